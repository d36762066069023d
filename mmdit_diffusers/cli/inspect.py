"""`mmdit inspect`: show how a data set will be read, without training."""

import json
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ..data.cache import Dataset
from ..data.load import check_usable, load_split, refuse_inside, skip_report
from ..errors import UserError
from ..pictures import grid, to_picture
from ..storage import atomically
from .flags import InspectFlags

SHEET_SIDE = 10
SHOWN_CAPTIONS = 5
SHOWN_NAMES = 20


def export(data: Dataset, folder: Path) -> None:
    with atomically(folder) as partial:
        partial.mkdir()
        with (partial / "metadata.jsonl").open("w") as table:
            for index, source in enumerate(tqdm(data.sources, "Exporting", leave=False, delay=1)):
                row = {"file_name": f"{index:08}.png", "source": source}
                if data.class_names:
                    row["label"] = data.class_names[data.conditions[index]]
                elif data.captions:
                    row["text"] = data.captions[data.conditions[index]]
                to_picture(data.images[index], data.has_alpha).save(partial / row["file_name"])
                table.write(json.dumps(row) + "\n")


def describe(data: Dataset) -> None:
    print(f"Layout: {data.layout}\nData: {data.summary()}")
    if data.class_names:
        for name, count in zip(data.class_names, np.bincount(data.conditions), strict=True):
            print(f"  {count:>9,}  {name}")
    if data.captions:
        stride = max(1, len(data.captions) // SHOWN_CAPTIONS)
        for caption in data.captions[::stride][:SHOWN_CAPTIONS]:
            print(f"  {caption[:110]!r}")
    for note in data.notes(SHOWN_NAMES):
        print(note)
    if data.skipped:
        print(skip_report(data, None))
    megabytes = sum(file.stat().st_size for file in data.folder.iterdir()) / 1e6
    print(f"Cache: {megabytes:,.1f} MB in {data.folder}")


def save_contact_sheet(data: Dataset, path: Path) -> None:
    rows = np.random.default_rng(0).permutation(len(data))[: SHEET_SIDE**2]
    rows = rows[data.conditions[rows].argsort()]
    path.parent.mkdir(parents=True, exist_ok=True)
    grid([to_picture(image, data.has_alpha) for image in data.images[rows]], SHEET_SIDE).save(path)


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

    sheet = flags.output or data.folder / "contact_sheet.png"
    save_contact_sheet(data, sheet)
    print(f"Contact sheet: {sheet}")
    if flags.export:
        export(data, flags.export.resolve())
        print(f"Exported {len(data):,} samples to {flags.export}")
