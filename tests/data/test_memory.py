"""Data that is given in memory."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pytest
import torch
from layouts import BY_CLASS, CAPTIONS, FLAT, LABELS, PIXELS, beside, png, read, values, write
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data.load import MEMORY_CACHES, load, load_split
from mmdit_diffusers.errors import UserError

TENSOR = torch.from_numpy(PIXELS)[:, None] / 255
PICTURES = [Image.fromarray(image) for image in PIXELS]
FILES = {"nothing": FLAT, "classes": BY_CLASS, "captions": FLAT | beside(".txt", CAPTIONS)}


class Items(torch.utils.data.Dataset):
    def __init__(self, item):
        self.item = item

    def __len__(self):
        return len(PIXELS)

    def __getitem__(self, index):
        return self.item(index % len(PIXELS))


def hugging_face():
    features = datasets.Features({"photo": datasets.Image(), "label": datasets.ClassLabel(names=["2", "9", "10"])})
    columns = {"photo": [{"bytes": png(image), "path": None} for image in PIXELS], "label": np.arange(12) // 4}
    return datasets.Dataset.from_dict(columns, features)


SOURCES = {
    "array": ("nothing", lambda: PIXELS),
    "float array": ("nothing", lambda: PIXELS[..., None].repeat(3, -1) / 255),
    "tensor": ("nothing", lambda: TENSOR.clone().requires_grad_()),
    "pictures": ("nothing", lambda: PICTURES),
    "labelled pair": ("classes", lambda: (TENSOR * 2 - 1, torch.from_numpy(LABELS))),
    "named pair": ("classes", lambda: (PICTURES, [str(label) for label in LABELS])),
    "captioned pair": ("captions", lambda: (PIXELS, CAPTIONS)),
    "columns": ("captions", lambda: {"images": PIXELS, "text": np.array(CAPTIONS)}),
    "tuples": ("classes", lambda: TensorDataset(TENSOR, torch.from_numpy(LABELS))),
    "dicts": ("captions", lambda: Items(lambda index: {"pixel_values": TENSOR[index], "caption": CAPTIONS[index]})),
    "images": ("nothing", lambda: Items(PICTURES.__getitem__)),
    "datasets": ("classes", hugging_face),
    "formatted datasets": ("classes", lambda: hugging_face().with_format("torch")),
}


@pytest.mark.parametrize("name", SOURCES)
def test_the_same_pictures_give_the_same_digest_as_files(name, tmp_path):
    kind, make = SOURCES[name]
    assert load(make(), DataConfig(resolution=[4])).digest == read(tmp_path, FILES[kind], resolution=[4]).digest


def test_opened_jpegs_give_the_same_digest_and_are_left_alone(tmp_path):
    PICTURES[0].resize((96, 96)).save(tmp_path / "a.jpg")
    flags = DataConfig(resolution=[8])
    image = Image.open(tmp_path / "a.jpg")
    assert load([image], flags).digest == load(str(tmp_path), flags).digest
    image.load()
    assert load([image], flags).digest == load(tmp_path, flags).digest and image.size == (96, 96)
    image.paste(0, (0, 0, 96, 96))
    assert load([image], flags).images.max() == 0


def test_a_torch_data_set_names_its_classes(tmp_path):
    steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    folder = ImageFolder(write(tmp_path, BY_CLASS), steps)
    data = load(Subset(folder, [0, 4]), DataConfig())
    assert values(data) == ["10", "2"] and np.array_equal(data.images[..., 0], PIXELS[[8, 0]])


def test_the_scale_belongs_to_the_set():
    bright_then_dark = [torch.full((1, 6, 6), 0.6), torch.full((1, 6, 6), -1.0)]
    assert load(bright_then_dark, DataConfig()).images[:, 0, 0, 0].tolist() == [204, 0]


def test_the_test_split_is_held_out():
    splits = datasets.DatasetDict(test=hugging_face().select([0, 1]), train=hugging_face())
    assert len(load(splits, DataConfig())) == 12
    assert len(load_split(splits, DataConfig(), held_out=True)) == 2
    assert load_split(PIXELS, DataConfig(), held_out=True) is None


def test_a_changed_array_is_read_again_and_old_caches_go(tmp_path):
    flags = DataConfig(cache_dir=tmp_path)
    pixels = PIXELS.copy()
    for value in range(MEMORY_CACHES + 3):
        pixels[7, 3, 3] = value
        assert load(pixels, flags).images[7, 3, 3, 0] == value
    assert len(list((tmp_path / "images").iterdir())) == MEMORY_CACHES + 1  # and one lock


@pytest.mark.parametrize("in_files", [False, True])
def test_it_works_in_a_thread(in_files, tmp_path):
    source = write(tmp_path, FLAT) if in_files else PIXELS
    with ThreadPoolExecutor(1) as thread:
        assert len(thread.submit(load, source, DataConfig()).result()) == 12


def test_the_process_is_left_as_it_was(tmp_path):
    script = f"""
import signal, sys, warnings
from PIL import Image
from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data.load import load
def state():
    return signal.getsignal(signal.SIGINT), Image.MAX_IMAGE_PIXELS, list(warnings.filters)
before = state()
load({str(write(tmp_path, FLAT))!r}, DataConfig())
load([{str(tmp_path / "00.png")!r}], DataConfig())
assert state() == before and "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Items(lambda index: (TENSOR[index] - 0.45) / 0.22), "pixels run from -2.*normalisation"),
        (lambda: Items(lambda index: TENSOR[index] * 2.6), "pixels run from"),
        (lambda: (PIXELS, LABELS[:5]), "one value for each image"),
        (lambda: PIXELS.reshape(12, 36), "must be shaped"),
        (lambda: np.zeros((8, 8, 3), np.uint8), "must be shaped"),
        (lambda: [], "holds no images"),
        (lambda: 7, "must be a path, an array"),
        (lambda: iter(PICTURES), "must be a path, an array"),
        (lambda: [1, 2, 3], "data#0 is not an image"),
        (lambda: DataLoader(PICTURES), "give its `dataset`"),
        (lambda: {"scans": PIXELS}, "name the images among scans"),
        (lambda: {"image": PIXELS, "group": LABELS}, "choose among group"),
    ],
)
def test_bad_input_says_why(make, message):
    with pytest.raises(UserError, match=message):
        load(make(), DataConfig())
