import gzip
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from helpers import snapshot
from hypothesis import given
from hypothesis import strategies as st
from layouts import (
    BY_CLASS,
    CAPTIONED,
    CAPTIONS,
    FLAT,
    LABELLED,
    LABELS,
    OTHER,
    PIXELS,
    ROWS,
    beside,
    idx,
    npz,
    png,
    read,
    table,
    tar,
    values,
    write,
)

from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data.load import load_split
from mmdit_diffusers.errors import UserError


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
    assert len(load_split(write(tmp_path, LABELLED[layout]()), DataConfig(), held_out=True) or []) == count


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
