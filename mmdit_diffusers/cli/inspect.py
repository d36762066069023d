import json
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ..data.cache import Dataset, to_picture
from ..data.load import check_usable, load_split, refuse_inside, skip_report
from ..errors import UserError
from ..pictures import grid
from ..storage import atomically
from .flags import InspectFlags

SHEET_SIDE = 10


def export(data: Dataset, folder: Path) -> None:
    images, column = data.images, "label" if data.class_names else "text"
    values = data.class_names or data.captions
    with atomically(folder) as partial:
        partial.mkdir()
        with (partial / "metadata.jsonl").open("w") as table:
            rows = zip(tqdm(data.sources, "Exporting", leave=False, delay=1), data.conditions, strict=True)
            for index, (source, condition) in enumerate(rows):
                row = {"file_name": f"{index:08}.png", "source": source} | (
                    {column: values[condition]} if values else {}
                )
                to_picture(images[index]).save(partial / row["file_name"])
                table.write(json.dumps(row) + "\n")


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
    conditions = data.conditions
    print(f"Layout: {data.layout}\nData: {data.summary()}")
    for name, count in zip(data.class_names or [], np.bincount(conditions), strict=False):
        print(f"  {count:>9,}  {name}")
    for caption in (data.captions or [])[:: max(1, len(data.captions or []) // 5)][:5]:
        print(f"  {caption[:110]!r}")
    if data.skipped:
        print(skip_report(data, None))
    print(f"Cache: {sum(file.stat().st_size for file in data.folder.iterdir()) / 1e6:,.1f} MB in {data.folder}")
    check_usable(data, flags)

    rows = np.random.default_rng(0).permutation(len(data))[: SHEET_SIDE**2]
    sheet = flags.output or data.folder / "contact_sheet.png"
    sheet.parent.mkdir(parents=True, exist_ok=True)
    grid([to_picture(image) for image in data.images[rows[conditions[rows].argsort()]]], SHEET_SIDE).save(sheet)
    print(f"Contact sheet: {sheet}")
    if flags.export:
        export(data, flags.export.resolve())
        print(f"Exported {len(data):,} samples to {flags.export}")
