"""`mmdit inspect`: show how a data set will be read, without training."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from ..data.buckets import on_equal_cells
from ..data.cache import Dataset
from ..data.load import cache_root, check_usable, load_split, refuse_inside, skip_report
from ..errors import UserError
from ..pictures import grid, to_picture
from ..storage import atomically
from .flags import InspectFlags

SHEET_SIDE = 10
SHOWN_BANDS = 16
SHOWN_CAPTIONS = 5
SHOWN_NAMES = 20
CONTROL_FOLDER = "conditioning_images"


def save_image(data: Dataset, row: int, path: Path) -> Path:
    """Bands as a TIFF in their own units. A picture as a PNG, with its values beside it if it is deep."""
    import tifffile

    path.parent.mkdir(exist_ok=True)
    [pixels] = data.framed(np.array([row]))
    if data.dtype != "uint8":
        from ..pipeline_mmdit import PixelFormat  # which imports torch

        values = PixelFormat(**data.pixel_format).to_units(pixels / np.iinfo(pixels.dtype).max)
        if data.shape[3] not in (1, 3):
            tifffile.imwrite(path.with_suffix(".tif"), values, photometric="minisblack", planarconfig="contig")
            return path.with_suffix(".tif")
        np.save(path.with_suffix(".npy"), values)
    to_picture(pixels, data.has_alpha).save(path.with_suffix(".png"))
    return path.with_suffix(".png")


def export(data: Dataset, folder: Path) -> None:
    with atomically(folder) as partial:
        partial.mkdir()
        with (partial / "metadata.jsonl").open("w") as table:
            for index, source in enumerate(tqdm(data.sources, "Exporting", leave=False, delay=1)):
                row = {"file_name": save_image(data, index, partial / f"{index:08}").name, "source": source}
                if data.class_names:
                    row["label"] = data.class_names[data.conditions[index]]
                elif data.captions:
                    row["text"] = data.captions[data.conditions[index]]
                if data.control is not None:
                    control = save_image(data.control, index, partial / CONTROL_FOLDER / f"{index:08}")
                    row["conditioning_image"] = f"{CONTROL_FOLDER}/{control.name}"
                if data.attribute_kinds:
                    row = row | data.attributes[index] | {"file_name": row["file_name"]}
                table.write(json.dumps(row) + "\n")


def describe_attribute(data: Dataset, name: str) -> str:
    given = [row[name] for row in data.attributes if name in row]
    missing = f"missing for {len(data) - len(given):,}"
    if data.attribute_kinds[name] == "number" and given:
        return f"  {name}: from {min(given):g} to {max(given):g}; {missing}"
    counts = Counter(word for value in given for word in ([value] if isinstance(value, str) else value))
    commonest = ", ".join(f"{word!r} ({count:,})" for word, count in counts.most_common(SHOWN_NAMES))
    return f"  {name}: {len(counts):,} values, most often {commonest}; {missing}"


def describe(data: Dataset) -> None:
    print(f"Layout: {data.layout}\nData: {data.summary()}")
    if data.class_names:
        for name, count in zip(
            data.class_names, np.bincount(data.conditions, minlength=len(data.class_names)), strict=True
        ):
            print(f"  {count:>9,}  {name}")
    if data.captions:
        stride = max(1, len(data.captions) // SHOWN_CAPTIONS)
        for caption in data.captions[::stride][:SHOWN_CAPTIONS]:
            print(f"  {caption[:110]!r}")
    for name in data.attribute_kinds:
        print(describe_attribute(data, name))
    for note in data.notes(SHOWN_NAMES):
        print(note)
    if data.skipped:
        print(skip_report(data, None))
    if not data.stream:
        megabytes = sum(file.stat().st_size for file in data.folder.rglob("*")) / 1e6
        print(f"Cache: {megabytes:,.1f} MB in {data.folder}")


def shown_pictures(data: Dataset, row: int) -> list[Image.Image]:
    [pixels] = data.framed(np.array([row]))
    bands = pixels.shape[2]
    if data.has_alpha or bands in (1, 3):
        return [to_picture(pixels, data.has_alpha)]
    shown = np.linspace(0, bands - 1, min(bands, SHOWN_BANDS)).round().astype(int)
    return [to_picture(pixels[..., [band]]) for band in shown]


def save_contact_sheet(data: Dataset, path: Path) -> None:
    """Each image follows its conditioning image. Measured bands lie side by side, in grey."""
    views = [data] if data.control is None else [data.control, data]
    each = sum(len(shown_pictures(view, 0)) for view in views)
    samples_a_line = max(1, SHEET_SIDE // each)
    rows = np.random.default_rng(0).permutation(len(data))[: SHEET_SIDE * samples_a_line]
    rows = rows[data.conditions[rows].argsort()]
    path.parent.mkdir(parents=True, exist_ok=True)
    pictures = [picture for row in rows for view in views for picture in shown_pictures(view, row)]
    grid(on_equal_cells(pictures), samples_a_line * each).save(path)


def run(flags: InspectFlags) -> None:
    path = flags.path or flags.train_data_dir
    if not (path or flags.dataset_name) or (flags.path and flags.train_data_dir):
        raise UserError("Name the data once: mmdit inspect PATH, or --dataset_name.")
    refuse_inside(path, flags.export, "--export")
    refuse_inside(path, flags.output, "--output")
    if flags.export and flags.export.exists() and any(flags.export.iterdir()):
        raise UserError(f"--export {flags.export} is not empty; name a new folder.")
    data = load_split(path, flags, held_out=False)
    assert data is not None
    describe(data)
    check_usable(data, flags)

    sheet = flags.output or (cache_root(flags) if data.stream else data.folder) / "contact_sheet.png"
    save_contact_sheet(data, sheet)
    print(f"Contact sheet: {sheet}")
    if flags.export:
        export(data, flags.export.resolve())
        print(f"Exported {len(data):,} samples to {flags.export}")
