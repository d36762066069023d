"""The cache, `mmdit inspect`, and data sets by name."""

import json
import os
import shutil

import numpy as np
import pytest
from helpers import mmdit
from layouts import BY_CLASS, FLAT, LABELLED, LABELS, PIXELS, idx, read, values, write
from PIL import Image

from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data import build
from mmdit_diffusers.data.load import load
from mmdit_diffusers.errors import UserError


def test_the_cache_is_reused_until_a_file_or_the_preprocessing_changes(tmp_path):
    flags = {"cache_dir": tmp_path / "cache"}
    first = read(tmp_path / "data", FLAT, **flags)
    built = (first.folder / "images.raw").stat().st_mtime_ns
    assert (read(tmp_path / "data", **flags).folder / "images.raw").stat().st_mtime_ns == built

    file = tmp_path / "data" / "00.png"
    status = file.stat()
    file.write_bytes(FLAT["01.png"])  # the same name and size, and then the same modification time
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    second = read(tmp_path / "data", **flags)
    assert np.array_equal(second.images[0, ..., 0], PIXELS[1]) and second.digest != first.digest
    assert not first.folder.exists() and np.array_equal(first.images[..., 0], PIXELS)  # a live run keeps its data
    assert read(tmp_path / "data", resolution=[4], **flags).shape == [12, 4, 4, 1]

    os.truncate(second.folder / "images.raw", 10)
    assert np.array_equal(read(tmp_path / "data", **flags).images[11, ..., 0], PIXELS[11])


@pytest.mark.parametrize("stage", ["write_manifest", "write_json"])
def test_a_cache_that_is_deleted_while_it_is_built(stage, tmp_path, monkeypatch):
    original = getattr(build, stage)
    deletions = [1]

    def delete_first(*arguments):
        if deletions:
            deletions.pop()
            shutil.rmtree(tmp_path / "cache")
        original(*arguments)

    monkeypatch.setattr(build, stage, delete_first)
    assert np.array_equal(read(tmp_path / "data", FLAT, cache_dir=tmp_path / "cache").images[..., 0], PIXELS)
    deletions += [1] * 20
    with pytest.raises(UserError, match=r"keeps deleting the cache.*--cache_dir"):
        read(tmp_path / "data", resolution=[4], cache_dir=tmp_path / "cache")


def test_the_cache_may_not_lie_in_the_data(tmp_path):
    with pytest.raises(UserError, match="never written to"):
        read(tmp_path, FLAT, cache_dir=tmp_path / "cache")


def test_the_bundled_digits():
    data = load(None, DataConfig())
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
    flags = DataConfig(dataset_name="mnist", cache_dir=tmp_path)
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
    data = load(None, DataConfig(dataset_name=str(write(tmp_path, files))))
    assert sorted(zip(values(data), map(bytes, data.images), strict=True)) == sorted(
        zip(map(str, LABELS), map(bytes, PIXELS), strict=True)
    )


def test_a_hub_data_set_that_cannot_be_reached(hub):
    with pytest.raises(UserError, match=r"(?s)me/absent.*--train_data_dir"):
        load(None, DataConfig(dataset_name="me/absent"))
