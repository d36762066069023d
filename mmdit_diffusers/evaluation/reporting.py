"""An evaluation as people and the model card read it: a table, a sheet of pictures, and a stored result."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ..pictures import grid, to_picture
from ..storage import read_json, write_json
from .classes import ClassReport
from .copies import Copies
from .measuring import Evaluation

SHEET_PAIRS = 32
SHEET_COLUMNS = 8
PRINTED_CLASSES = 20
STORED_CLASSES = 1000
LONGEST_NAME = 30


@dataclass
class Setting:
    """What was measured, and how."""

    weights: str  # their digest
    data: str
    features: str | None
    num_samples: int
    num_real: int
    steps: int
    guidance: float
    seed: int

    def replaces(self, earlier: dict[str, object]) -> bool:
        keys = ("weights", "data", "features", "num_samples", "steps", "guidance")
        return all(earlier[key] == getattr(self, key) for key in keys)


def rounded(value: object) -> object:
    if isinstance(value, float):
        return float(f"{value:.4g}")
    return value


def weakest_classes(reports: list[ClassReport], count: int) -> list[ClassReport]:
    """All of them in their own order, or if there are more, the `count` that most need a look."""
    if len(reports) <= count:
        return reports

    def badness(report: ClassReport) -> tuple[float, float]:
        misread = 0.0 if report.accuracy is None else 1 - report.accuracy
        return max(report.copies, misread), report.samples

    return sorted(reports, key=badness, reverse=True)[:count]


def store_result(path: Path, setting: Setting, evaluation: Evaluation) -> None:
    """Add to the results in `path`, in place of any earlier one of the same setting."""
    result = asdict(setting)
    result["metrics"] = {name: rounded(value) for name, value in evaluation.metrics.items()}
    if evaluation.classes:
        reports = weakest_classes(evaluation.classes, STORED_CLASSES)
        result["classes"] = [{key: rounded(value) for key, value in asdict(report).items()} for report in reports]
    kept = []
    if path.exists():
        kept = [earlier for earlier in read_json(path) if not setting.replaces(earlier)]
    write_json(path, [*kept, result])


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def class_table(reports: list[ClassReport]) -> list[str]:
    shown = weakest_classes(reports, PRINTED_CLASSES)
    rows = [("Class", "Images", "Samples", "Accuracy", "Distance", "Copies")]
    for report in shown:
        counts = f"{report.images:,}", f"{report.samples:,}"
        figures = figure(report.accuracy), figure(report.distance), figure(report.copies)
        rows.append((report.name[:LONGEST_NAME], *counts, *figures))
    width = max(len(name) for name, *_ in rows)
    lines = [f"  {name:{width}}" + "".join(f"{cell:>10}" for cell in cells) for name, *cells in rows]
    if len(shown) < len(reports):
        lines.append(f"  These are the {len(shown)} of {len(reports):,} classes with most copies or wrong samples.")
    return lines


def summary(setting: Setting, evaluation: Evaluation) -> str:
    lines = [
        f"{setting.num_samples:,} samples against {setting.num_real:,} real images,"
        f" {setting.steps} steps, guidance {setting.guidance}:"
    ]
    lines += [f"  {value:10.4g}  {name}" for name, value in evaluation.metrics.items()]
    if evaluation.classes:
        lines += ["", *class_table(evaluation.classes), ""]
    return "\n".join(lines + evaluation.left_out)


def nearest_sheet(samples: np.ndarray, training: np.ndarray, copies: Copies) -> Image.Image:
    """The most suspect samples, each left of its nearest training picture."""
    pictures = []
    for place in copies.distance_ratios.argsort(kind="stable")[:SHEET_PAIRS]:
        pictures.append(to_picture(samples[place]))
        pictures.append(to_picture(training[copies.nearest_rows[place]]))
    return grid(pictures, SHEET_COLUMNS)
