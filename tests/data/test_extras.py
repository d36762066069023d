"""Attributes, conditioning images and the instance prompt."""

import json

import datasets
import numpy as np
import pytest
from helpers import mmdit
from hypothesis import given
from hypothesis import strategies as st
from layouts import (
    BY_CLASS,
    CAPTIONS,
    FLAT,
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
from PIL import Image
from test_rules import under, workbook

from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data.cells import as_cell, read_attributes
from mmdit_diffusers.data.formats import Formats
from mmdit_diffusers.data.load import load, load_split
from mmdit_diffusers.errors import UserError

COLUMNS = {
    "Dose mg": [None, *(index * 0.25 for index in range(11))],
    "treated": [True, False, None] * 4,
    "tags": [["round", "dark red"], ["round"], None] * 4,
}
ROWS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
HEADER = ["file_name", *COLUMNS]


def cells(number=str, tags=";".join, missing=""):
    def spell(row):
        dose, treated, words = row.values()
        return [missing if dose is None else number(dose), treated, tags(words) if words else ""]

    return [HEADER, *([name, *spell(row)] for name, row in zip(FLAT, ROWS, strict=True))]


def json_lines(rows):
    return "".join(json.dumps({"file_name": name} | row) + "\n" for name, row in zip(FLAT, rows, strict=True))


ATTRIBUTES = {
    "csv": lambda: FLAT | {"metadata.csv": table(cells())},
    "pandas": lambda: under("images", FLAT) | {"wells.csv": table(cells(tags=str, missing="NaN"))},
    "german": lambda: (
        FLAT | {"a.csv": table(cells(lambda dose: str(dose).replace(".", ","), ", ".join, "NA"), delimiter=";")}
    ),
    "workbook": lambda: FLAT | {"a.xlsx": workbook(cells(float, "|".join))},
    "jsonl": lambda: FLAT | {"metadata.jsonl": json_lines(ROWS)},
    "sidecars": lambda: FLAT | beside(".json", map(json.dumps, ROWS)),
    "tar": lambda: {"0.tar": tar(FLAT | beside(".json", map(json.dumps, ROWS)))},
    "parquet": lambda: {"a.parquet": parquet(**COLUMNS)},
}


@pytest.mark.parametrize("layout", ATTRIBUTES)
def test_attributes_are_the_same_from_every_format(layout, tmp_path):
    data = read(tmp_path, ATTRIBUTES[layout](), attribute_columns=list(COLUMNS))
    assert data.attribute_kinds == {"Dose mg": "number", "treated": "category", "tags": "tags"}
    assert data.attributes[:3] == [
        {"treated": "true", "tags": ["dark red", "round"]},
        {"Dose mg": 0, "treated": "false", "tags": ["round"]},
        {"Dose mg": 0.25},
    ]
    in_memory = load({"image": PIXELS, **COLUMNS}, DataConfig(attribute_columns=list(COLUMNS)))
    assert data.digest == in_memory.digest != load(PIXELS, DataConfig()).digest and not data.unused


def test_attributes_go_with_classes_and_captions(tmp_path):
    doses = {"doses.csv": table(cells()[:-1])}
    data = read(tmp_path / "a", BY_CLASS | doses, attribute_columns=["dose_mg"])
    assert data.class_names == ["2", "9", "10"] and data.skipped == [["10/11.png", "has no row with its attributes"]]
    assert read(tmp_path / "b", FLAT | beside(".txt", CAPTIONS) | doses, attribute_columns=["tags"]).captions
    with pytest.raises(UserError, match=r"gives its images a 'size'.*Dose mg, treated"):
        read(tmp_path / "a", attribute_columns=["size"])


def test_measurements_point_to_attributes_and_held_out_ones_keep_their_kind(tmp_path):
    arrays = npz(x_train=PIXELS, y_train=np.arange(12) / 8, x_test=PIXELS[:2], y_test=[np.nan, np.nan])
    with pytest.raises(UserError, match="--attribute_columns 'label'"):
        read(tmp_path, {"a.npz": arrays})
    assert read(tmp_path, attribute_columns=["label"]).attributes[4] == {"label": 0.5}
    formats = Formats.of_data(read(tmp_path, attribute_columns=["y"]))
    assert load_split(tmp_path, DataConfig(), held_out=True, formats=formats).attribute_kinds == {"y": "number"}


def column(texts, name="a", kind=None):
    _, rows = read_attributes({name: kind}, [[as_cell(text, name)] for text in texts], ["x.png"] * len(texts))
    return [row.get(name) for row in rows]


@given(st.lists(st.floats(-1e7, 1e7), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]), st.booleans())
def test_numbers_in_any_notation(numbers, marks, grouped):
    texts = [f"{number:{',' * grouped}.2f}".translate(str.maketrans(",.", marks)) for number in numbers]
    assert column([*texts, "n/a"]) == [*(round(number, 2) for number in numbers), None]


@given(
    st.lists(st.sets(st.sampled_from(["a", "b c", "é", "7"]), min_size=1).map(sorted), min_size=1),
    st.sampled_from([str, json.dumps, list, np.array, lambda words: str(np.array(words)), "; ".join, "|".join]),
)
def test_tags_in_any_notation(rows, spell):
    assert column(list(map(spell, rows)), kind="tags") == rows


def test_other_columns_settle_a_notation_and_namesakes_are_named():
    columns = {"image": PIXELS[:2], "dose": ["0,5", "2"], "count": ["1.234", "7"], "site": ["Oslo", "OSLO"]}
    data = load(columns, DataConfig(attribute_columns=["dose", "count", "site"]))
    assert data.attributes[0]["count"] == 1234 and "'OSLO' and 'Oslo'" in data.notes()[0]


def test_kinds_are_guessed_or_given():
    assert column(["007", "12"]) == ["007", "12"] and column([1.0, 2], kind="category") == ["1", "2"]
    assert column(["NA", "EU", ""]) == ["NA", "EU", None] and column(["Doe, J.", "Roe, K."]) == ["Doe, J.", "Roe, K."]
    assert column(["haze road", "road"], name="tags") == [["haze", "road"], ["road"]]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["1,234", "12"], "decimals or thousands"),
        (["3.000", "12"], "decimals or thousands"),
        (["1", "2.5", "<0.1"], "'<0.1' for x.png, which is no number"),
        ([[0.5, 0.25]], "measurements and no tags"),
        ([{"x": 1}], "nested"),
        ([f"{index} mg" for index in range(60)], "seldom repeat.*a:category"),
    ],
)
def test_an_unclear_attribute_is_refused(texts, message):
    with pytest.raises(UserError, match=message):
        column(texts)


EDGES = {name: png(255 - image) for name, image in zip(FLAT, PIXELS, strict=True)}
LISTED = [{"edges": f"other/{index}.png"} for index in range(12)]
PAIRS = {
    "folders": lambda: under("photos", FLAT) | under("edges", EDGES),
    "inside": lambda: FLAT | under("edges", EDGES),
    "splits": lambda: {
        f"{split}_{role}/{name}": (files if split == "train" else dict.fromkeys(files, files["00.png"]))[name]
        for split in ("train", "test")
        for role, files in (("photos", FLAT), ("edges", EDGES))
        for name in files
    },
    "endings": lambda: FLAT | {name.replace(".", "_edges."): image for name, image in EDGES.items()},
    "arrays": lambda: FLAT | {f"edges/{index:02}.npy": npy(255 - image) for index, image in enumerate(PIXELS)},
    "table": lambda: (
        FLAT
        | {row["edges"]: image for row, image in zip(LISTED, EDGES.values(), strict=True)}
        | {"metadata.jsonl": json_lines(LISTED)}
    ),
    "zip": lambda: {"a.zip": zipped(under("photos", FLAT) | under("edges", EDGES))},
    "tar": lambda: {"0.tar": tar(FLAT | {name.replace(".", ".edges."): image for name, image in EDGES.items()})},
    "parquet": lambda: {"a.parquet": parquet(edges=list(EDGES.values()))},
    "npz": lambda: {"a.npz": npz(images=PIXELS, edges=255 - PIXELS)},
}


@pytest.mark.parametrize("layout", PAIRS)
def test_pairs_are_the_same_from_every_layout(layout, tmp_path):
    data = read(tmp_path, PAIRS[layout](), conditioning_image_column="edges")
    assert (data.images[..., 0] == PIXELS).all() and (data.control.images[..., 0] == 255 - PIXELS).all()
    assert not data.skipped and (layout == "splits" or not data.unused)
    columns = {"image": PIXELS, "edges": 255 - PIXELS}
    assert data.digest == load(columns, DataConfig(conditioning_image_column="edges")).digest
    assert data.digest != load(columns | {"edges": PIXELS}, DataConfig(conditioning_image_column="edges")).digest


def test_partners_beside_the_given_folder_and_their_faults(tmp_path):
    edges = {name: EDGES[name[-6:]] for name in BY_CLASS} | {"2/01.png": b"no", "2/02.png": png(PIXELS[0, :3])}
    del edges["2/00.png"]
    write(tmp_path, under("photos", BY_CLASS) | under("edges", edges))
    data = read(tmp_path / "photos", conditioning_image_column="edges")
    assert [problem[:37] for _, problem in data.skipped] == [
        "has no conditioning image of its own ",
        "has a conditioning image that is not ",
        "has a conditioning image of another s",
    ]
    write(tmp_path, {"edges/2/00.png": EDGES["00.png"]})
    assert len(read(tmp_path / "photos", conditioning_image_column="edges")) == len(data) + 1
    with pytest.raises(UserError, match=r"no column or folder 'depth'.*folders are: 10, 2, 9"):
        read(tmp_path / "photos", conditioning_image_column="depth")


@pytest.mark.parametrize("kind", ["ids", "palette", "deep ids", "lines"])
def test_masks_are_not_blended_and_lines_are_not_broken(kind):
    ids = (PIXELS[0] % 3 * 4).repeat(7, 0).repeat(7, 1)
    palette = Image.fromarray(ids).convert("P")
    palette.putpalette(np.random.default_rng(0).bytes(768))
    lines = np.zeros_like(ids)
    lines[:, 13] = 255
    control = {"ids": ids, "palette": palette, "deep ids": ids * np.uint16(300), "lines": lines}[kind]
    data = load({"image": [ids], "mask": [control]}, DataConfig(conditioning_image_column="mask", resolution=[10]))
    colours = np.unique(data.control.images.reshape(100, -1), axis=0)
    assert colours.max() > 30 if kind == "lines" else len(colours) == 3


def test_the_instance_prompt_fills_in(tmp_path):
    prompt = {"instance_prompt": "a  zorb"}
    assert values(read(tmp_path / "a", BY_CLASS, **prompt)) == ["a zorb"] * 12
    some = ["", "own", *["a zorb"] * 10]
    for name, files in {
        "sidecars": FLAT | {"00.txt": "", "01.txt": "own"},
        "table": FLAT | {"metadata.csv": "file_name,text,label\n00.png,,x\n01.png,own,y\n"},
        "parquet": {"a.parquet": parquet(text=[None, "own", *[""] * 10])},
    }.items():
        assert values(read(tmp_path / name, files, **prompt)) == [text or "a zorb" for text in some]
    assert load((PIXELS, np.arange(12) % 2), DataConfig(**prompt)).captions == ["a zorb"]


@pytest.mark.parametrize("condition", [{}, {"label": "cat"}, {"text": "a cat"}])
@pytest.mark.parametrize("suffix", [".png", ".npz"])
def test_a_folder_of_samples_reads_back(condition, suffix, tmp_path):
    images = {
        name: FLAT[name] if suffix == ".png" else npz(image=pixels) for name, pixels in zip(FLAT, PIXELS, strict=True)
    }
    rows = [
        {"file_name": name.replace(".png", suffix), "category": index % 2, "conditioning_image": "inputs/a.png"}
        | condition
        | {"seed": index, "settings": {"steps": 4}}
        for index, name in enumerate(FLAT)
    ]
    files = {row["file_name"]: image for row, image in zip(rows, images.values(), strict=True)}
    data = read(tmp_path, files | {"inputs/a.png": EDGES["00.png"], "metadata.jsonl": json_lines(rows)})
    assert (data.images[..., 0] == PIXELS).all() and not data.skipped
    assert (data.class_names or data.captions or []) == list(condition.values())
    assert read(tmp_path, conditioning_image_column="conditioning_image", attribute_columns=["category"]).is_paired


def test_inspect_exports_pairs_and_attributes(tmp_path, capsys):
    flags = {"attribute_columns": list(COLUMNS)}
    write(tmp_path / "data", ATTRIBUTES["csv"]() | under("conditioning_image", EDGES))
    flags["conditioning_image_column"] = "conditioning_image"
    mmdit("inspect", tmp_path / "data", export=tmp_path / "out", **flags)
    assert "Dose mg: from 0 to 2.5; missing for 1" in capsys.readouterr().out
    assert read(tmp_path / "out", **flags).digest == read(tmp_path / "data", **flags).digest


def test_class_ids_in_attributes_get_their_names():
    features = {"image": datasets.Image(), "parts": datasets.List(datasets.ClassLabel(names=["ear", "tail"]))}
    rows = {"image": [{"bytes": FLAT["00.png"], "path": None}], "parts": [[1]]}
    data = datasets.Dataset.from_dict(rows, datasets.Features(features))
    assert load(data, DataConfig(attribute_columns=["parts"])).attributes == [{"parts": ["tail"]}]
