"""A change costs only its own part; caches without pixels; and aspect buckets."""

import multiprocessing
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import exit_codes, tiny_pipeline, tiny_vae, train
from hypothesis import given
from hypothesis import strategies as st
from layouts import png, read, tar, write
from PIL import Image

from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data import encoded, parts, pieces
from mmdit_diffusers.data.buckets import bucket_sizes
from mmdit_diffusers.data.captions import cached_text
from mmdit_diffusers.data.formats import Formats
from mmdit_diffusers.data.load import load
from mmdit_diffusers.data.readers import folders
from mmdit_diffusers.data.source import BucketTurns
from mmdit_diffusers.errors import UserError
from mmdit_diffusers.pipeline_mmdit import encode_images
from mmdit_diffusers.pretrained import load_text_encoder
from mmdit_diffusers.recipe.schema import Batching
from mmdit_diffusers.tasks.encoding import build_source, encode_samples

LATENTS_ONLY = Formats(keeps_pixels=False)


def noise(seed, shape=(40, 40, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def shard(seed):
    files = {f"{index}.png": png(noise([seed, index])) for index in range(2)}
    return tar(files | {f"{index}.txt": "a " * seed + "left" * index for index in range(2)})


SHARDS = {f"{index:02}.tar": shard(index) for index in range(20)}


@pytest.fixture
def decoded(monkeypatch):
    """The sources that are decoded for a cache."""
    sources = []
    add = parts.PartWriter.add
    monkeypatch.setattr(
        parts.PartWriter,
        "add",
        lambda self, *chunk: sources.extend(one.source for one in chunk[0]) or add(self, *chunk),
    )
    return sources


def test_one_of_twenty_shards_costs_a_twentieth(tmp_path, decoded, t5):
    vae, images, said = tiny_vae(), [], []
    vae.encoder.register_forward_hook(lambda _, inputs, __: images.extend(inputs[0]))
    pipe = tiny_pipeline(text=load_text_encoder(str(t5)), text_dim=16)

    def encode(files, cache="cache"):
        decoded.clear()
        images.clear()
        data = load(write(tmp_path / "data", files), DataConfig(cache_dir=tmp_path / cache), formats=LATENTS_ONLY)
        return (
            data,
            encoded.cached_latents(data, vae, False, "no", said.append),
            cached_text(data, pipe, said.append)[0],
        )

    first, *_ = encode(SHARDS)
    assert (len(decoded), len(images)) == (40, 40) and not list(tmp_path.glob("cache/**/images.raw"))
    assert np.array_equal(first.images[[5, 0]], [noise([2, 1]), noise([0, 0])])
    assert encode({"notes.md": "new"})[0].digest == first.digest and (len(decoded), len(images)) == (0, 0)
    assert encode({"07.tar": SHARDS["07.tar"]})[0].digest == first.digest and (len(decoded), len(images)) == (2, 0)
    assert not said
    data, latents, text = encode({"07.tar": shard(21)})
    assert (len(decoded), len(images)) == (2, 2) and "kept 38 latents, encoded 2, and deleted 2" in said[0]
    assert "encoded 2" in said[1]
    fresh, fresh_latents, fresh_text = encode({}, "fresh")
    assert data.digest == fresh.digest != first.digest
    assert np.allclose(latents, fresh_latents, atol=5e-3) and np.allclose(text, fresh_text, atol=5e-3)
    write(tmp_path / "data", {"00.tar": shard(22)})
    with pytest.raises(UserError, match="has changed since it was read"):
        data.images[0]


def test_loose_files_change_in_groups_and_may_turn_a_set_to_colour(tmp_path, decoded, monkeypatch):
    monkeypatch.setattr(folders, "GROUP_FILES", 4)
    read(tmp_path, {f"{index}.png": png(noise(index, (4, 4))) for index in range(60)})
    for files, channels in (({"30a.png": png(noise(0, (4, 4, 3)))}, 3), ({"30a.png": png(noise(0, (4, 4)))}, 1)):
        decoded.clear()
        data = read(tmp_path, files)
        assert 0 < len(decoded) < 15 and data.shape == [61, 4, 4, channels]
        assert data.digest == read(tmp_path, cache_dir=tmp_path.with_name(f"fresh-{channels}")).digest


def cache_and_encode(folder, log, barrier):
    finish = parts.PartWriter.finish
    waited = set()

    def note(what):
        with log.open("a") as file:
            file.write(f"{what} {multiprocessing.current_process().name}\n")
        if what not in waited:  # so that each must have a piece in hand at once
            waited.add(what)
            barrier.wait(60)

    parts.PartWriter.finish = lambda self: note("decoded") or finish(self)
    encoded.GROUP_IMAGES = 4
    vae = tiny_vae()
    vae.encoder.register_forward_hook(lambda *_: note("encoded"))
    data = load(folder, DataConfig(cache_dir=log.with_name("cache")), formats=LATENTS_ONLY)
    assert encoded.cached_latents(data, vae, False, "no").any(axis=(1, 2, 3, 4)).all()


def test_processes_share_the_work(tmp_path):
    context = multiprocessing.get_context("fork")
    arguments = write(tmp_path / "data", SHARDS), tmp_path / "log", context.Barrier(2)
    processes = [context.Process(target=cache_and_encode, args=arguments) for _ in range(2)]
    for process in processes:
        process.start()
    assert exit_codes(*processes) == [0, 0]
    lines = (tmp_path / "log").read_text().splitlines()
    assert len(set(lines)) == 4 and len(lines) == 20 + 10


def test_a_folder_that_a_faster_process_clears_away_is_no_error(tmp_path, monkeypatch):
    finished = []

    def vanish(*_, **__):
        finished.append(True)
        raise FileNotFoundError

    monkeypatch.setattr(pieces.FileLock, "acquire", vanish)
    assert list(pieces.claim(tmp_path, ["piece"], lambda _: bool(finished), wait=True)) == []
    with pytest.raises(FileNotFoundError):
        list(pieces.claim(tmp_path, ["piece"], lambda _: False, wait=True))


@given(st.integers(4, 128), st.sampled_from([1, 4, 8, 16]))
def test_buckets_have_about_one_area(side, multiple):
    size = (2 * side * multiple,) * 2
    sizes = np.array(bucket_sizes(size, multiple))
    assert not (sizes % multiple).any() and sizes.prod(1).max() <= 1.1 * np.prod(size)
    assert sizes.prod(1).min() >= 0.75 * np.prod(size) and (sizes[:, 0] / sizes[:, 1]).max() > 1.4


@given(st.lists(st.integers(0, 4), min_size=1, max_size=30))
def test_each_bucket_has_turns_by_its_size(buckets):
    turns = BucketTurns(np.array(buckets), seed=1)
    expected = [(bucket, turn) for bucket in set(buckets) for turn in range(2 * buckets.count(bucket))]
    assert sorted(map(turns.at, range(2 * len(buckets)))) == sorted(expected)


def shaped(folder):
    """Each picture is of one colour, which tells its shape."""
    shapes = [(20, 40), (40, 20), (30, 30), (20, 40)]
    pictures = [
        png(np.full((*shape, 3), (5 * shape[0], 5 * shape[1], index), np.uint8))
        for index, shape in enumerate(shapes * 3)
    ]
    return write(folder, {f"{'ab'[index > 0]}/{index}.png": picture for index, picture in enumerate(pictures)})


def batching(**changes):
    unused = dict.fromkeys(Batching.__dataclass_fields__)
    return Batching(
        **unused
        | {"random_flip": False, "batch_size": 4, "seed": 0, "condition_dropout": 0, "noise_block": 256}
        | changes
    )


@pytest.mark.parametrize("vae", [None, tiny_vae()])
def test_a_step_has_one_shape_on_all_processes(vae, tmp_path):
    formats = Formats(keeps_pixels=vae is None)
    data = load(shaped(tmp_path), DataConfig(aspect_buckets=True, resolution=[40]), multiple=2, formats=formats)
    samples = encode_samples(data, tiny_pipeline(vae=vae), batching(), "no", print)
    whole, half = (build_source(samples, batching(), torch.device("cpu"), count - 1, count) for count in (1, 2))
    seen = set()
    for step, (batch, _) in enumerate(islice(whole.batches(0), 12)):
        assert torch.equal(batch["data"][2:], half.batch(step)[0]["data"])
        images = np.stack(data.framed(whole.rows(step).numpy()))
        assert np.sign(images.shape[1] - images.shape[2]) == np.sign(int(images[0, 0, 0, 0]) - int(images[0, 0, 0, 1]))
        torch.testing.assert_close(
            batch["data"], encode_images(vae, encoded.to_unit(images) * 2 - 1), atol=5e-3, rtol=0
        )
        seen.add(images.shape)
    assert len(seen) == 3


def test_rare_classes_are_repeated_in_training_only(tmp_path):
    recipe = batching(class_repeats={"a": 5})
    samples = encode_samples(read(shaped(tmp_path), aspect_buckets=True), tiny_pipeline(), recipe, "no", print)
    source = build_source(samples, recipe, torch.device("cpu"), 0, 1)
    assert len(samples) == 12 and torch.cat(list(map(source.rows, range(16)))).bincount().tolist() == [20, *[4] * 11]


def test_a_bucketed_run_on_latents_previews_validates_and_checks_for_copies(vae, tmp_path, capsys):
    flags = {"aspect_buckets": True, "resolution": 40, "validation_steps": 2, "validation_features": "pixels"}
    run = train(tmp_path / "run", shaped(tmp_path / "data"), 2, vae=vae, previews=True, **flags)
    assert "Copies of training images" in capsys.readouterr().out and Image.open(run / "samples.png").width > 100
