"""The same twelve images, in every layout."""

import csv
import gzip
import io
import json
import struct
import tarfile
import zipfile

import numpy as np
from PIL import Image

from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data.load import load

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 6, 6), np.uint8)
LABELS = np.repeat(np.array([2, 9, 10], np.uint8), 4)
CAPTIONS = [f'a "café", number {index}' for index in range(9)] + ["007", "NA", "1.50"]


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "png")
    return file.getvalue()


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size = len(content := content.encode() if isinstance(content, str) else content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def parquet(**columns):
    import datasets

    data = datasets.Dataset.from_dict({"img": [{"bytes": png(image), "path": None} for image in PIXELS], **columns})
    data = data.cast_column("img", datasets.Image())
    if "label" in columns:
        data = data.cast_column("label", datasets.ClassLabel(names=["2", "9", "10"]))
    data.to_parquet(file := io.BytesIO())
    return file.getvalue()


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in sorted(files, reverse=True):
            archive.writestr(name, files[name])
    return file.getvalue()


def idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def jsonl(column, values):
    return "".join(
        json.dumps({"file_name": name, column: value}) + "\n" for name, value in zip(FLAT, values, strict=True)
    )


def beside(suffix, values):
    return {name.replace(".png", suffix): str(value) for name, value in zip(FLAT, values, strict=True)}


FLAT = {f"{index:02}.png": png(image) for index, image in enumerate(PIXELS)}
BY_CLASS = {f"{label}/{name}": image for label, (name, image) in zip(LABELS, FLAT.items(), strict=True)}
ROWS = [["file_name", "text"], *map(list, zip(FLAT, CAPTIONS, strict=True))]
OTHER = png(PIXELS[0] // 2)
LABELLED = {
    "class folders": lambda: BY_CLASS,
    "splits": lambda: {f"Train/{name}": image for name, image in BY_CLASS.items()} | {"val/2/a.png": OTHER},
    "nested": lambda: {f"set/images/{name}": image for name, image in BY_CLASS.items()},
    "csv": lambda: FLAT | {"metadata.csv": table([["file_name", "label"], *zip(FLAT, LABELS, strict=True)])},
    "jsonl": lambda: FLAT | {"metadata.jsonl": jsonl("label", LABELS.tolist())},
    "parquet": lambda: {"data/train-0.parquet": parquet(label=[0] * 4 + [1] * 4 + [2] * 4), "data/test-0.parquet": b""},
    "tar": lambda: {"shard-0.tar": tar(FLAT | beside(".cls", LABELS))},
    "tar with json": lambda: {"0.tar": tar(FLAT | beside(".json", [f'{{"label": {label}}}' for label in LABELS]))},
    "idx": lambda: {
        "train-images-idx3-ubyte.gz": gzip.compress(idx(PIXELS)),
        "train-labels.idx1-ubyte": idx(LABELS),
        "t10k-images-idx3-ubyte": b"",
    },
    "npz": lambda: {"set.npz": npz(images=PIXELS[:, None] / 255, labels=LABELS.astype(float))},
    "keras npz": lambda: {
        "set.npz": npz(x_train=PIXELS, y_train=LABELS[:, None], x_test=PIXELS[:2], y_test=LABELS[:2])
    },
}
CAPTIONED = {
    "txt": lambda: FLAT | beside(".txt", CAPTIONS) | {"README.txt": "about"},
    "caption": lambda: FLAT | beside(".CAPTION", [f"\ufeff{caption}\r\n" for caption in CAPTIONS]),
    "after the suffix": lambda: FLAT | beside(".png.txt", CAPTIONS),
    "jsonl": lambda: FLAT | {"metadata.jsonl": "\ufeff" + jsonl("text", CAPTIONS).replace('"1.50"', "1.50") + "\r\n"},
    "parquet": lambda: {"a.parquet": parquet(caption=CAPTIONS)},
    "tar": lambda: {"0.tar": tar(FLAT | beside(".txt", CAPTIONS))},
    "npz": lambda: {"set.npz": npz(images=PIXELS, captions=np.array(CAPTIONS))},
    "csv": lambda: FLAT | {"metadata.csv": table(ROWS)},
    "spreadsheet": lambda: (
        FLAT | {"Metadata.CSV": "\ufeff" + table([["File Name", " TEXT", ""], ["", ""], *ROWS[1:], []], delimiter=";")}
    ),
    "utf-16": lambda: FLAT | {"metadata.csv": table(ROWS, delimiter="\t").encode("utf-16")},
    "title": lambda: FLAT | {"metadata.csv": "sep=,\nMy pictures\n" + table(ROWS, quoting=csv.QUOTE_ALL)},
    "windows paths": lambda: (
        {f"img/{name}": image for name, image in FLAT.items()}
        | {"metadata.csv": table([ROWS[0], *([f".\\IMG\\{name}", text] for name, text in ROWS[1:])])}
    ),
    "table above splits": lambda: (
        {f"train/{name}": image for name, image in FLAT.items()}
        | {
            "test/a.png": OTHER,
            "metadata.csv": table([ROWS[0], ["test/a.png", "x"], *([f"train/{n}", t] for n, t in ROWS[1:])]),
        }
    ),
}


def read(root, files=(), **flags):
    return load(write(root, dict(files)), DataConfig(**flags))


def values(data):
    return [(data.class_names or data.captions)[index] for index in data.conditions]
