import csv
import gzip
import io
import json
import os
import struct
import tarfile
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from helpers import mmdit, snapshot
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mmdit_diffusers.data.load import load, load_split
from mmdit_diffusers.errors import UserError
from mmdit_diffusers.flags import DataFlags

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
    return load(write(root, dict(files)), DataFlags(**flags))


def values(data):
    return [(data.class_names or data.captions)[index] for index in data.conditions]


@pytest.mark.parametrize("layout", LABELLED)
def test_every_layout_gives_the_same_samples_and_labels(layout, tmp_path):
    before = snapshot(write(tmp_path, LABELLED[layout]()))
    data = read(tmp_path)
    assert np.array_equal(data.images, PIXELS[..., None]) and data.skipped == []
    assert data.class_names == ["2", "9", "10"] and values(data) == list(map(str, LABELS))
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("layout", CAPTIONED)
def test_every_layout_gives_the_same_samples_and_captions(layout, tmp_path):
    data = read(tmp_path, CAPTIONED[layout]())
    assert np.array_equal(data.images, PIXELS[..., None]) and values(data) == CAPTIONS and data.skipped == []


@pytest.mark.parametrize(("layout", "count"), [("splits", 1), ("keras npz", 2), ("class folders", 0), ("npz", 0)])
def test_held_out_splits(layout, count, tmp_path):
    assert len(load_split(write(tmp_path, LABELLED[layout]()), DataFlags(), held_out=True) or []) == count


def test_a_flat_folder_is_unconditional_and_colour_is_found_anywhere(tmp_path):
    data = read(tmp_path, FLAT | {"ZZ.PNG": png(np.full((6, 6, 3), (9, 0, 0), np.uint8))})
    assert (data.class_names, data.captions, data.shape) == (None, None, [13, 6, 6, 3])
    assert read(tmp_path, channels=1, resolution=[4, 2]).shape == [13, 4, 2, 1]


def test_a_class_may_be_called_train(tmp_path):
    assert read(tmp_path, {"train/a.png": OTHER, "bus/a.png": OTHER}).class_names == ["bus", "train"]


def test_litter_is_ignored_and_class_ids_do_not_move(tmp_path):
    litter = [
        ".ipynb_checkpoints/a.png",
        "2/._00.png",
        "__MACOSX/2/a.png",
        "2/@eaDir/a.png",
        "9/Thumbs.db",
        ".DS_Store",
    ]
    write(tmp_path, BY_CLASS | dict.fromkeys(litter, OTHER))
    (tmp_path / "1").mkdir()
    (tmp_path / "2" / "loop").symlink_to(tmp_path)
    data = read(tmp_path)
    assert (data.class_names, len(data), data.skipped) == (["2", "9", "10"], 12, [])


def test_names_match_across_unicode_forms(tmp_path):
    stored = unicodedata.normalize("NFD", "été/한글.png")
    data = read(tmp_path, {stored: OTHER, "猫/a.png": OTHER, "metadata.csv": "file_name\nété/한글.png\n猫/a.png\n"})
    assert data.class_names == ["été", "猫"]


def test_columns_can_be_chosen(tmp_path):
    rows = [["file_name", "text", "group"], *([name, "words", "g"] for name in FLAT)]
    assert read(tmp_path, FLAT | {"metadata.csv": table(rows)}).captions == ["words"]
    assert read(tmp_path, label_column="Group").class_names == ["g"]
    assert read(tmp_path, label_column="none").summary().count("no classes or captions") == 1
    assert read(tmp_path, caption_column="group").captions == ["g"]
    with pytest.raises(UserError, match=r"no column 'kind' for --label_column; it has: file_name, text, group"):
        read(tmp_path, label_column="kind")


def test_a_few_faults_are_named_and_skipped(tmp_path):
    rows = [*ROWS[:-1], ["../outside.png", "x"], ["cut.png", "x"], ["long.png", "x" * 10_001]]
    write(tmp_path, {"outside.png": OTHER})
    data = read(tmp_path / "data", FLAT | {"cut.png": OTHER[:60], "long.png": OTHER, "metadata.csv": table(rows)})
    assert values(data) == CAPTIONS[:-1]
    reasons = dict(data.skipped)
    assert reasons.keys() == {"../outside.png", "11.png", "cut.png", "long.png"}
    assert "no such image" in reasons["../outside.png"] and "no row" in reasons["11.png"]
    assert "truncated" in reasons["cut.png"] and "10,000 characters" in reasons["long.png"]


def test_many_faults_stop_the_run(tmp_path):
    with pytest.raises(UserError, match=r"(?s)Skipped 8 of 20.*bad0.jpg.*--max_skipped"):
        read(tmp_path, FLAT | {f"bad{index}.jpg": b"" for index in range(8)})
    assert len(read(tmp_path, max_skipped=0.5)) == 12


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (lambda: {"notes.md": "x"}, "holds no images"),
        (lambda: FLAT | {"set.npz": npz(images=PIXELS)}, "mixes npz"),
        (lambda: FLAT | {"metadata.csv": table(ROWS), "metadata.jsonl": ""}, "keep one table"),
        (lambda: FLAT | {"metadata.csv": table(ROWS).encode("cp1252")}, "line 2, is not UTF-8"),
        (lambda: FLAT | {"metadata.csv": "file_name,text\n00.png,red, round\n"}, "line 2: more cells"),
        (lambda: FLAT | {"metadata.csv": 'file_name,text\n00.png,"open\n01.png,b\n'}, "unexpected end"),
        (lambda: FLAT | {"metadata.csv": table(ROWS[1:])}, "no header"),
        (lambda: FLAT | beside(".txt", [""] * 12), "Every caption is empty"),
        (lambda: FLAT | {"metadata.csv": table([["file_name", "about"], *ROWS[1:]])}, "choose among about"),
        (lambda: FLAT | {"metadata.jsonl": '{"file_name": "00.png"}\n[1]\n'}, "line 2, is not one JSON object"),
        (lambda: {"set.npz": npz(images=np.array([{}], object))}, "set.npz cannot be read.*pickle"),
        (lambda: {"set.npz": npz(images=PIXELS, labels=LABELS[:5])}, "one value for each image"),
        (lambda: {"set.npz": npz(images=PIXELS.reshape(12, 36))}, "must be numbers shaped"),
        (lambda: {"images-idx3-ubyte.gz": gzip.compress(b"")[:10] + b"\xff" * 30}, "gz cannot be read"),
        (lambda: {"a.parquet": b"PAR1"}, "a.parquet cannot be read"),
        (lambda: {"a.tar": tar(FLAT)[:2048]}, "a.tar ends early"),
        (lambda: {"a.tar": tar(FLAT)[:1600]}, "a.tar cannot be read"),
        (lambda: {"a.tar": tar(BY_CLASS)}, "unpack it"),
        (lambda: {"images-idx3-ubyte": idx(PIXELS)[:-5]}, "idx3-ubyte cannot be read"),
    ],
)
def test_what_cannot_be_read_says_why(files, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path, files())


@given(
    st.lists(
        st.text(st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from(',;"\n\t|'), max_size=12),
        min_size=12,
        max_size=12,
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_caption_survives_any_csv_dialect(captions, separator, encoding):
    captions = ["first", *captions[1:]]  # a table whose captions are all empty is refused
    text = table([ROWS[0], *zip(FLAT, captions, strict=True)], delimiter=separator)
    with tempfile.TemporaryDirectory() as folder:
        data = read(Path(folder), FLAT | {"metadata.csv": text.encode(encoding)})
    assert values(data) == [" ".join(unicodedata.normalize("NFC", caption).split()) for caption in captions]


@given(st.sampled_from(["tar", "npz", "idx", "csv", "jsonl"]), st.floats(0, 1), st.binary(max_size=3))
def test_a_damaged_file_gives_data_or_a_message(layout, place, junk):
    files = LABELLED[layout]()
    name = max(files, key=lambda name: len(files[name]))
    content = files[name].encode() if isinstance(files[name], str) else files[name]
    at = int(place * len(content))
    with tempfile.TemporaryDirectory() as folder:
        try:
            assert 0 < len(read(Path(folder), files | {name: content[:at] + junk + content[at + 2 :]})) <= 12
        except UserError as error:
            assert name in str(error) or "Skipped" in str(error)


def test_the_cache_is_reused_until_a_file_or_the_preprocessing_changes(tmp_path):
    flags = {"cache_dir": tmp_path / "cache"}
    first = read(tmp_path / "data", FLAT, **flags)
    built = (first.folder / "images.u8").stat().st_mtime_ns
    assert (read(tmp_path / "data", **flags).folder / "images.u8").stat().st_mtime_ns == built

    file = tmp_path / "data" / "00.png"
    status = file.stat()
    file.write_bytes(FLAT["01.png"])  # the same name and size, and then the same modification time
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    second = read(tmp_path / "data", **flags)
    assert np.array_equal(second.images[0, ..., 0], PIXELS[1]) and second.digest != first.digest
    assert not first.folder.exists() and np.array_equal(first.images[..., 0], PIXELS)  # a live run keeps its data
    assert read(tmp_path / "data", resolution=[4], **flags).shape == [12, 4, 4, 1]

    os.truncate(second.folder / "images.u8", 10)
    assert np.array_equal(read(tmp_path / "data", **flags).images[11, ..., 0], PIXELS[11])


def test_the_cache_may_not_lie_in_the_data(tmp_path):
    with pytest.raises(UserError, match="never written to"):
        read(tmp_path, FLAT, cache_dir=tmp_path / "cache")


def test_the_bundled_digits():
    data = load(None, DataFlags())
    assert data.shape == [5000, 28, 28, 1] and np.bincount(data.conditions).tolist() == [500] * 10


def test_inspect_reports_and_exports_what_training_sees(tmp_path, capsys):
    write(tmp_path / "data", BY_CLASS | {"9/bad.jpg": b"no"})
    mmdit("inspect", tmp_path / "data", resolution=4, export=tmp_path / "out", output=tmp_path / "sheet.png")
    report = capsys.readouterr().out
    assert all(text in report for text in ("class folders", "4  10", "9/bad.jpg", "Cache:"))
    assert Image.open(tmp_path / "sheet.png").width > 100
    first = json.loads((tmp_path / "out" / "metadata.jsonl").read_text().splitlines()[0])
    assert first == {"file_name": "00000000.png", "source": "2/00.png", "label": "2"}
    assert read(tmp_path / "out").digest == read(tmp_path / "data", resolution=[4]).digest
    with pytest.raises(SystemExit, match="not empty"):
        mmdit("inspect", tmp_path / "data", export=tmp_path / "out")


def test_a_torchvision_data_set_by_name(tmp_path, hub, monkeypatch):
    from torchvision.datasets import MNIST

    monkeypatch.setattr(MNIST, "mirrors", [f"{hub.url}/nothing/"])
    flags = DataFlags(dataset_name="mnist", cache_dir=tmp_path)
    with pytest.raises(UserError, match=r"(?s)no network.*--train_data_dir"):
        load(None, flags)
    files = {"images-idx3-ubyte": idx(PIXELS), "labels-idx1-ubyte": idx(LABELS % 10)}
    write(
        tmp_path / "downloads/MNIST/raw",
        {f"{split}-{name}": files[name] for name in files for split in ("train", "t10k")},
    )
    data = load(None, flags)
    assert np.array_equal(data.images[..., 0], PIXELS) and data.class_names == ["0", "2", "9"]


@pytest.mark.parametrize("layout", ["parquet", "splits"])
def test_a_data_set_through_the_datasets_library(layout, tmp_path):
    files = {name.replace("Train", "train"): content for name, content in LABELLED[layout]().items() if content}
    data = load(None, DataFlags(dataset_name=str(write(tmp_path, files))))
    assert sorted(zip(values(data), map(bytes, data.images), strict=True)) == sorted(
        zip(map(str, LABELS), map(bytes, PIXELS), strict=True)
    )


def test_a_hub_data_set_that_cannot_be_reached(hub):
    with pytest.raises(UserError, match=r"(?s)me/absent.*--train_data_dir"):
        load(None, DataFlags(dataset_name="me/absent"))
