"""An evaluation as people and the model card read it: a table, a sheet of pictures, and a stored result."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ..data.cache import Dataset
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
SHORTEST_FORECAST = 60  # seconds


@dataclass
class Setting:
    """What was measured, and how."""

    weights: str  # their digest
    data: str
    features: str | None
    num_samples: int
    num_real: int | None  # unknown if there are only their statistics
    steps: int
    guidance: float
    seed: int

    def replaces(self, earlier: dict[str, object]) -> bool:
        keys = ("weights", "data", "features", "num_samples", "num_real", "steps", "guidance")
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
        return max(report.copies or 0.0, misread), report.samples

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


def rough_time(seconds: float) -> str:
    if seconds < 90:
        return f"{round(seconds, -1):.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"


def forecast(drawing_seconds: float, feature_seconds: float, is_standard: bool) -> str | None:
    """For an evaluation that is worth a warning."""
    total = drawing_seconds + feature_seconds
    if total < SHORTEST_FORECAST:
        return None
    line = f"This will take about {rough_time(total)}, {feature_seconds / total:.0%} of it for features."
    if is_standard:
        return line
    remedy = " or a smaller --feature_size" if feature_seconds > 2 * drawing_seconds else ""
    return f"{line} For a quicker, rougher figure, give fewer --num_samples{remedy}."


def summary(setting: Setting, evaluation: Evaluation) -> str:
    real = setting.data if setting.num_real is None else f"{setting.num_real:,} real images"
    lines = [f"{setting.num_samples:,} samples against {real}, {setting.steps} steps, guidance {setting.guidance}:"]
    lines += [f"  {value:10.4g}  {name}" for name, value in evaluation.metrics.items()]
    if evaluation.classes:
        lines += ["", *class_table(evaluation.classes), ""]
    return "\n".join(lines + evaluation.left_out)


def nearest_sheet(samples: np.ndarray, training: np.ndarray, copies: Copies, alpha: bool = False) -> Image.Image:
    """The most suspect samples, each left of its nearest training picture."""
    pictures = []
    for place in copies.distance_ratios.argsort(kind="stable")[:SHEET_PAIRS]:
        pictures.append(to_picture(samples[place], alpha))
        pictures.append(to_picture(training[copies.nearest_rows[place]], alpha))
    return grid(pictures, SHEET_COLUMNS)


def partner_sheet(samples: np.ndarray, data: Dataset, rows: np.ndarray) -> Image.Image:
    """The first samples, each left of the real picture that it should match, and right of any control picture."""
    pictures = []
    for sample, row in zip(samples[:SHEET_PAIRS], rows, strict=False):
        if data.control:
            pictures.append(to_picture(data.control.images[row], data.control.has_alpha))
        pictures += [to_picture(sample, data.has_alpha), to_picture(data.images[row], data.has_alpha)]
    return grid(pictures, SHEET_COLUMNS // 2 * (3 if data.control else 2))
