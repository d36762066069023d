"""The general rules: tables of any name, splits, archives, and no file passed over in silence."""

import io
import json
import tempfile
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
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
    beside,
    npy,
    npz,
    parquet,
    png,
    read,
    table,
    tar,
    values,
    write,
    zipped,
)

from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data.load import load, load_split
from mmdit_diffusers.errors import UserError

NAMES = [str(label) for label in LABELS]
STEMS = [name.removesuffix(".png") for name in FLAT]
SENTENCES = [f"a thing, number {index}" for index in range(12)]


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def rows(header, *columns, **dialect):
    return table([*([header] if header else []), *zip(*columns, strict=True)], **dialect)


def workbook(lines):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Data")
    for line in lines:
        sheet.append(line)
    book.save(file := io.BytesIO())
    return file.getvalue()


def plain_parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO())
    return file.getvalue()


def coco(names, captions):
    images = [{"id": 100 + index, "file_name": name} for index, name in enumerate(names)]
    notes = [{"image_id": 100 + index, "caption": text} for index, texts in enumerate(captions) for text in texts]
    return json.dumps({"annotations": notes, "images": images})


def held_out_count(root, **flags):
    return len(load_split(root, DataConfig(**flags), held_out=True) or [])


def assert_is(data, expected):
    assert np.array_equal(data.images[..., 0], PIXELS) and data.skipped == []
    assert (values(data) if data.class_names or data.captions else None) == expected


MORE_LABELLED = {
    "ids without zeros": lambda: under("img", FLAT) | {"t.csv": rows(["id", "breed"], range(12), NAMES)},
    "a competition": lambda: (
        under("train", FLAT)
        | {"test/00.png": OTHER, "labels.csv": rows(["id", "label"], STEMS, NAMES)}
        | {"sample_submission.csv": "id,label\n00,2\n", "test.csv": "id,age\n00,7\n"}
    ),
    "a workbook": lambda: (
        FLAT | {"docs/Book1.xlsx": workbook([["Scans"], [], ["Scan", "Class"], *zip(FLAT, LABELS, strict=True)])}
    ),
    "one-hot columns": lambda: (
        FLAT | {"truth.csv": rows(["image", "2", "9", "10"], STEMS, *np.eye(3).repeat(4, axis=1))}
    ),
    "a list": lambda: under("a", FLAT) | {"list.txt": rows(None, under("a", FLAT), NAMES, delimiter=" ")},
    "paths of another machine": lambda: FLAT | {"x.tsv": rows(["path", "class"], under("C:\\me", FLAT), NAMES)},
    "stylegan": lambda: (
        under("00000", FLAT)
        | {"dataset.json": json.dumps({"labels": list(zip(under("00000", FLAT), LABELS.tolist(), strict=True))})}
    ),
    "a parquet table": lambda: FLAT | {"metadata.parquet": plain_parquet(file_name=list(FLAT), label=LABELS)},
    "a split column": lambda: (
        FLAT
        | {"z.png": OTHER}
        | {"a.csv": rows(["file", "label", "split"], [*FLAT, "z.png"], [*NAMES, 2], ["train"] * 12 + ["test"])}
    ),
    "a table for each split": lambda: (
        FLAT | {"z.png": OTHER, "train.csv": rows(["file", "label"], FLAT, NAMES), "val.csv": "file,label\nz.png,2"}
    ),
    "json beside each": lambda: FLAT | beside(".json", [json.dumps({"label": name}) for name in NAMES]),
    "splits inside classes": lambda: (
        {name.replace("/", "/train/"): image for name, image in BY_CLASS.items()} | {"2/test/a.png": OTHER}
    ),
    "masks": lambda: BY_CLASS | {name.replace(".png", "-masklabel.png"): OTHER for name in BY_CLASS},
    "no suffixes": lambda: {name.removesuffix(".png"): image for name, image in BY_CLASS.items()},
    "a table of credits": lambda: BY_CLASS | {"credits.csv": rows(["file", "studio"], BY_CLASS, ["a", "b"] * 6)},
    "a table of epochs": lambda: BY_CLASS | {"log.csv": rows(["epoch", "label"], range(12), "ab" * 6)},
    "npy": lambda: {"x_train.npy": npy(PIXELS), "y_train.npy": npy(LABELS), "x_test.npy": npy(PIXELS[:2])},
    "npy files": lambda: {name[:-3] + "npy": npy(image) for name, image in zip(BY_CLASS, PIXELS, strict=True)},
    "zips": lambda: {"train.zip": zipped(FLAT), "labels.csv": rows(["id", "label"], STEMS, NAMES)},
}
MORE_CAPTIONED = {
    "flickr": lambda: under("Images", FLAT) | {"captions.txt": rows(["image", "caption"], FLAT, SENTENCES)},
    "tokens": lambda: FLAT | {"token.txt": rows(None, [f"{name}#0" for name in FLAT], SENTENCES, delimiter="\t")},
    "coco": lambda: (
        under("train2017", FLAT)
        | {"val2017/z.png": OTHER, "annotations/captions_val2017.json": coco(["z.png"], [["other"]])}
        | {"annotations/captions_train2017.json": coco(FLAT, zip(SENTENCES))}
    ),
    "a json object": lambda: FLAT | {"all.json": json.dumps(dict(zip(STEMS, SENTENCES, strict=True)))},
    "a folder of captions": lambda: under("images", FLAT) | under("captions", beside(".txt", SENTENCES)),
    "latent caches": lambda: FLAT | beside(".txt", SENTENCES) | beside("_6x6_te.npz", ["?"] * 12),
    "img2dataset tars": lambda: {
        "00000.tar": tar(FLAT | beside(".txt", SENTENCES)),
        "00000.parquet": plain_parquet(key=STEMS),
        "00000_stats.json": "{}",
    },
    "img2dataset files": lambda: (
        under("00000", FLAT | beside(".txt", SENTENCES) | beside(".json", ["{}"] * 12))
        | {"00000.parquet": plain_parquet(key=STEMS), "00000_stats.json": "{}"}
    ),
}
MORE_BARE = {
    "a folder of masks": lambda: under("image", FLAT) | under("mask", dict.fromkeys(FLAT, OTHER)),
    "boxes": lambda: FLAT | beside(".txt", ["1 0.5 0.5 0.2 0.1\n0 .1 .1 .1 .1"] * 12) | {"classes.txt": "a\nb"},
    "shards": lambda: under("00000", FLAT) | {"dataset.json": '{"labels": null}'},
    "one npy": lambda: {"faces.npy": npy(PIXELS)},
    "a file for each class": lambda: {"bus.npz": npz(x=PIXELS[:6]), "train.npz": npz(x=PIXELS[6:])},
    "a lone test file": lambda: {"data.npz": npz(x=PIXELS), "test.npz": npz(x=PIXELS[:2])},
    "splits in file names": lambda: {f"img/Train_{name}": FLAT[name] for name in FLAT} | {"img/Test_0.png": OTHER},
    "images beside test": lambda: under("images", FLAT) | {"test/a.png": OTHER},
}


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        pytest.param(make, expected, id=name)
        for layouts, expected in ((MORE_LABELLED, NAMES), (MORE_CAPTIONED, SENTENCES), (MORE_BARE, None))
        for name, make in layouts.items()
    ],
)
def test_layouts_as_people_keep_them(make, expected, tmp_path):
    assert_is(read(tmp_path, make()), expected)


@given(
    st.sampled_from(["labels.csv", "meta/My table.tsv", "captions.txt", "a/b/rows.jsonl", "rows.json", "b.xlsx"]),
    st.sampled_from(["", "images/", "data/all/"]),
    st.sampled_from(["{folder}{stem}.png", "{stem}.png", "{stem}", "/content/{folder}{stem}.PNG", "{stem}.jpg"]),
    st.sampled_from(["id", "filename", "Image ID", "photo"]),
    st.permutations(range(12)),
    st.booleans(),
)
def test_a_table_is_found_whatever_its_name_place_and_spelling(name, folder, spelling, column, order, as_path):
    lines = [(CAPTIONS[index], spelling.format(folder=folder, stem=STEMS[index])) for index in order]
    objects = [{"caption": caption, column: typed} for caption, typed in lines]
    content = {
        ".jsonl": "\n".join(map(json.dumps, objects)),
        ".json": json.dumps(objects),
        ".xlsx": workbook([("caption", column), *lines]),
    }.get(Path(name).suffix, table([("caption", column), *lines], delimiter=";"))
    with tempfile.TemporaryDirectory() as scratch:
        root = write(Path(scratch, "set"), {folder + file: image for file, image in FLAT.items()} | {name: content})
        data = load(root / name if as_path and name.count("/") < 2 else root, DataConfig())
    assert_is(data, CAPTIONS)
    assert data.notes() == []


@given(
    st.sampled_from(["train", "Training", "train2017", "train_images", "TrainSet", "training-data"]),
    st.lists(st.sampled_from(["test", "test1", "val2017", "Validation", "testset", "valid_imgs"]), min_size=1),
    st.sampled_from(["", "data/", "a/b/"]),
)
def test_held_out_images_are_never_trained_on(training, others, lead):
    files = under(lead + training, BY_CLASS) | {f"{lead}{other}/2/a.png": OTHER for other in others}
    with tempfile.TemporaryDirectory() as scratch:
        assert_is(read(Path(scratch), files), NAMES)
        assert held_out_count(Path(scratch)) > 0


@given(st.sets(st.sampled_from(["train", "train_station", "test_tube", "valley", "testudo", "trainers", "mask"])))
def test_siblings_show_that_a_folder_is_a_class(names):
    names = {"bus", "no_mask", *names}
    with tempfile.TemporaryDirectory() as scratch:
        files = {f"{name}/{name[:2]}.png": OTHER for name in names}
        assert set(read(Path(scratch), files).class_names) == names


@given(
    st.sampled_from([BY_CLASS, under("train", FLAT) | {"val/a.png": OTHER}, {"set.npz": npz(images=PIXELS)}]),
    st.sets(st.sampled_from(["a.dng", "2/b.psd", "notes.txt", "x.json", "t.csv", "old.zip", "e.npy", "loose.png"])),
)
def test_every_file_is_used_or_named(files, extras):
    with tempfile.TemporaryDirectory() as scratch:
        data = read(Path(scratch), files | dict.fromkeys(extras, OTHER) | {"README.md": "", ".DS_Store": ""})
    used = {source.partition("#")[0] for source in data.sources}
    assert len(data) == 12 and used | set(data.unused) | set(dict(data.skipped)) == {*files, *extras}
    assert all(repr(name) in "".join(data.notes(most=20)) for name in data.unused)


@pytest.mark.parametrize("layout", ["splits", "csv", "parquet", "tar", "idx", "npz", "txt"])
def test_a_zip_is_its_folder(layout, tmp_path):
    files = (CAPTIONED | LABELLED)[layout]()
    write(tmp_path, {"set.zip": zipped(under("été", files) | {"__MACOSX/a.png": OTHER})})
    assert load(tmp_path / "set.zip", DataConfig()).digest == read(tmp_path / "folder", files).digest


def test_large_files_in_a_zip(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 500, 400, 3), np.uint8)
    files = {"a.png": png(pixels[0]), "b.png": png(pixels[1].reshape(500, -1).astype(np.uint16) * 16)}
    assert (
        read(tmp_path / "zip", {"a.zip": zipped(files)}).images.tobytes()
        == read(tmp_path / "f", files).images.tobytes()
    )


def test_a_damaged_zip_is_named(tmp_path):
    archive = zipped(FLAT)
    assert "cannot be unpacked" in read(tmp_path, {"a.zip": archive[:60] + b"????" + archive[64:]}).skipped[0][1]
    with pytest.raises(UserError, match=r"a\.zip cannot be read"):
        read(tmp_path, {"a.zip": archive[:-30]})


def test_a_saved_arrow_folder(tmp_path):
    write(tmp_path, {"a.parquet": parquet(label=[0] * 4 + [1] * 4 + [2] * 4)})
    rows = datasets.Dataset.from_parquet(str(tmp_path / "a.parquet"))
    datasets.DatasetDict(train=rows, test=rows.select([0, 1])).save_to_disk(tmp_path / "saved")
    assert_is(read(tmp_path / "saved"), NAMES)
    assert held_out_count(tmp_path / "saved") == 2


def test_one_hot_arrays_are_classes(tmp_path):
    data = read(tmp_path, {"a.npz": npz(x=PIXELS, y=np.eye(3).repeat(4, axis=0))})
    assert_is(data, list("000011112222"))


@pytest.mark.parametrize(
    "make",
    [
        lambda both: FLAT | {"c.json": coco(FLAT, both)},
        lambda both: {"a.parquet": parquet(caption=both)},
        lambda both: FLAT | {"c.csv": rows(["file", "caption_1", "caption_2"], FLAT, *zip(*both, strict=True))},
    ],
)
def test_all_of_an_images_captions_are_used(make, tmp_path):
    both = list(zip(CAPTIONS, SENTENCES, strict=True))
    data = read(tmp_path, make(both))
    assert values(data) == [caption for pair in both for caption in pair]
    assert np.array_equal(data.images[..., 0], PIXELS.repeat(2, axis=0))


def test_a_label_tells_namesakes_apart(tmp_path):
    files = {"cat/1.png": FLAT["00.png"], "dog/1.png": FLAT["01.png"]}
    data = read(tmp_path, files | {"t.csv": "file,kind,text\n1.png,dog,barks\n1.png,cat,purrs\n"})
    assert values(data) == ["purrs", "barks"]


def test_a_row_of_another_split_never_labels_a_namesake(tmp_path):
    listed = rows(["file", "label"], [*under("train", FLAT)][1:], NAMES[1:]) + "val/00.png,wrong\n"
    data = read(tmp_path, under("train", FLAT) | {"labels.csv": listed})
    assert values(data) == NAMES[1:] and data.skipped == [["train/00.png", "has no row in labels.csv"]]


def test_unlabelled_test_images_are_no_held_out_split_for_a_named_column(tmp_path):
    write(tmp_path, MORE_LABELLED["a competition"]())
    assert held_out_count(tmp_path) == 1 and held_out_count(tmp_path, label_column="label") == 0


def test_lists_of_names_split_class_folders(tmp_path):
    lists = {"meta/train.txt": "\n".join(name.removesuffix(".png") for name in BY_CLASS), "meta/test.txt": "9/z\n"}
    assert_is(read(tmp_path, BY_CLASS | {"9/z.png": OTHER} | lists), NAMES)
    assert values(load_split(tmp_path, DataConfig(), held_out=True)) == ["9"]


def test_several_unnamed_columns_are_no_caption(tmp_path):
    with pytest.raises(UserError, match="choose among column 2, column 3"):
        read(tmp_path, FLAT | {"boxes.txt": rows(None, FLAT, NAMES, range(12), delimiter="\t")})


TWO_TABLES = FLAT | {name: rows(["file", "label"], FLAT, [name, "x"] * 6) for name in ("a.csv", "b.csv")}


@pytest.mark.parametrize(
    ("files", "message", "remedy"),
    [
        (BY_CLASS | {"test/a.png": OTHER}, "move 10, 2, 9 into .*--label_column folder", {"label_column": "folder"}),
        (TWO_TABLES, "a.csv and b.csv say different things.*--train_data_dir", {"label_column": "none"}),
        (
            FLAT | {"t.csv": rows(["file", "sex", "site"], FLAT, "mf" * 6, "abc" * 4)},
            "choose among sex, site with --label_column .* --caption_column",
            {"label_column": "site"},
        ),
        (
            {"faces.npy": npy(PIXELS), "who.npy": npy(LABELS)},
            "faces, who; name the images with --image_column",
            {"image_column": "faces", "label_column": "who"},
        ),
    ],
)
def test_what_is_ambiguous_stops_and_names_the_flags(files, message, remedy, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path, files)
    assert len(read(tmp_path, **remedy)) >= 12


@pytest.mark.parametrize(
    "make",
    [
        lambda doses: FLAT | {"metadata.csv": rows(["file_name", "dose"], FLAT, doses)},
        lambda doses: {"a.npz": npz(images=PIXELS, dose=doses)},
        lambda doses: {"a.parquet": parquet(dose=doses)},
    ],
)
def test_measurements_are_no_classes(make, tmp_path):
    with pytest.raises(UserError, match="'dose' holds measurements"):
        read(tmp_path, make(np.linspace(0.1, 7.3, 12)), label_column="dose")
    assert read(tmp_path, make(np.array([0.5, 1.5] * 6)), label_column="dose").class_names == ["0.5", "1.5"]
