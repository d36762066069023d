import threading
from itertools import islice
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from helpers import tiny_pipeline, tiny_vae
from hypothesis import given
from hypothesis import strategies as st

from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data import encoded
from mmdit_diffusers.data.cache import Dataset
from mmdit_diffusers.data.captions import Captions, cached_text
from mmdit_diffusers.data.fields import Choices, Labels, Latents, Pixels
from mmdit_diffusers.data.load import load
from mmdit_diffusers.data.source import BatchSource, Samples, upload
from mmdit_diffusers.pipeline_mmdit import encode_images
from mmdit_diffusers.pretrained import load_text_encoder

CPU = torch.device("cpu")


def numbered(count):
    images = torch.arange(count * 2).byte().view(count, 1, 2, 1)
    return Samples({"image": Pixels(images), "label": Labels(torch.arange(count), count)}, torch.arange(count))


def first_batches(batches, count, start=0):
    return [
        batch | {"noise": draws.normal(batch["data"]), "time": draws.stratified()}
        for batch, draws in islice(batches.batches(start), count)
    ]


@given(st.integers(1, 30), st.integers(1, 40))
def test_each_epoch_holds_each_sample_once(count, batch_size):
    batches = BatchSource(numbered(count), CPU, batch_size, range(batch_size))
    order = torch.cat([batch["class_labels"] for batch in first_batches(batches, 2 * count // batch_size + 1)])
    assert order[:count].sort().values.tolist() == order[count : 2 * count].sort().values.tolist() == list(range(count))


@given(st.sampled_from([1, 3, 100, 200]), st.integers(1, 4), st.integers(0, 50))
def test_a_batch_is_the_same_on_any_number_of_processes(size, ranks, step):
    def part(share):
        return first_batches(BatchSource(numbered(7), CPU, size * ranks, share, 1, True, 0.5), 1, step)[0]

    whole, parts = part(range(size * ranks)), [part(range(rank * size, (rank + 1) * size)) for rank in range(ranks)]
    torch.testing.assert_close({key: torch.cat([part[key] for part in parts]) for key in whole}, whole, atol=0, rtol=0)
    assert len(whole["noise"].unique(dim=0)) == size * ranks


def test_streaming_gives_the_same_batches(monkeypatch):
    resident = BatchSource(numbered(9), CPU, 4, range(4), random_flip=True, condition_dropout=0.3)
    monkeypatch.setattr(Samples, "fits", lambda *_: False)
    streaming = BatchSource(numbered(9), CPU, 4, range(4), random_flip=True, condition_dropout=0.3)
    assert resident.is_resident and not streaming.is_resident
    torch.testing.assert_close(first_batches(streaming, 7, 3), first_batches(resident, 10)[3:])


def test_a_cache_larger_than_memory_streams(tmp_path):
    count = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total) // 2**20
    with (tmp_path / "images.raw").open("wb") as file:
        file.truncate(count * 2**20)  # sparse, so it takes no room
    data = Dataset(tmp_path, "", [count, 1024, 1024, 1], None, None, [], "")
    batches = BatchSource(
        Samples({"image": Pixels(encoded.as_tensor(data.images))}, torch.arange(count)), CPU, 2, range(2)
    )
    assert not batches.is_resident and (first_batches(batches, 3)[-1]["data"] == -1).all()


def test_prefetching_threads_draw_nothing_and_move_nothing(monkeypatch):
    """A Mac's GPU may be used from one thread only."""
    threads = set()

    def noting(function):
        return lambda *args, **kwargs: threads.add(threading.current_thread()) or function(*args, **kwargs)

    monkeypatch.setattr(Samples, "fits", lambda *_: False)
    monkeypatch.setattr(torch, "Generator", noting(torch.Generator))
    monkeypatch.setattr(Labels, "decode", noting(Labels.decode))
    first_batches(BatchSource(numbered(9), CPU, 4, range(4), random_flip=True, condition_dropout=0.3), 5)
    assert threads == {threading.current_thread()}


def test_a_copy_to_a_mac_never_runs_ahead_of_its_source():
    calls = []
    tensor = SimpleNamespace(is_cpu=True, to=lambda device, non_blocking=False: calls.append(non_blocking))
    tensor.pin_memory = lambda: tensor
    upload(tensor, torch.device("mps"))
    upload(tensor, torch.device("cuda"))
    assert calls == [False, True]


@given(st.integers(2, 50), st.integers(1, 49))
def test_a_split_loses_nothing_and_shares_nothing(count, chosen):
    rest, held_out = numbered(count).split(chosen)
    assert len(held_out) == min(count, chosen)
    assert sorted([*rest.rows.tolist(), *held_out.rows.tolist()]) == list(range(count))


@pytest.mark.parametrize("padded_length", [None, 3])
def test_a_dropped_caption_is_the_empty_one(padded_length):
    tokens = torch.tensor([10, 11, 20, 21, 22, 0])[:, None]
    captions = Captions(torch.tensor([0, 1]), tokens, torch.tensor([0, 2, 5, 6]), padded_length)
    batch = captions.decode(captions.read(torch.tensor([0, 1])), Choices(torch.tensor([False, True]), None))
    mask = batch["encoder_attention_mask"]
    assert mask.shape == (2, padded_length or 2)
    assert batch["encoder_hidden_states"][mask].flatten().tolist() == [10, 11, 0]


def test_dropout_gives_the_null_label():
    [batch] = first_batches(BatchSource(numbered(5), CPU, 4000, range(4000), condition_dropout=0.1), 1)
    assert (batch["class_labels"] == 5).float().mean() == pytest.approx(0.1, abs=0.02)


def test_each_cached_latent_meets_its_own_caption(captioned, t5):
    data, vae = load(captioned, DataConfig()), tiny_vae()
    pipe = tiny_pipeline(text=load_text_encoder(str(t5)), text_dim=16)
    pipe.register_to_config(max_sequence_length=4)
    text, starts, cut = cached_text(data, pipe)
    assert cut == 2 and len(starts) == len(data.captions) + 2
    latents = encoded.as_tensor(encoded.cached_latents(data, vae, True, "no"))
    captions = Captions(torch.from_numpy(data.conditions), encoded.as_tensor(text), torch.from_numpy(starts), None)
    samples = Samples({"image": Latents(latents), "caption": captions}, torch.arange(len(data)))
    batches = BatchSource(samples, CPU, 16, range(16), random_flip=True)
    [batch], rows = first_batches(batches, 1), batches.rows(0).numpy()

    embeds, mask = pipe.encode_prompt([data.captions[index] for index in data.conditions[rows]])
    assert torch.equal(batch["encoder_attention_mask"], mask)
    torch.testing.assert_close(batch["encoder_hidden_states"][mask].float(), embeds[mask], atol=5e-3, rtol=0)
    torch.testing.assert_close(
        samples.null(CPU)["encoder_hidden_states"].float(), pipe.encode_prompt("")[0], atol=5e-3, rtol=0
    )
    pixels = encoded.to_unit(data.images[rows]) * 2 - 1
    matches = torch.stack(
        [(batch["data"] - encode_images(vae, view)).abs().amax((1, 2, 3)) < 5e-3 for view in (pixels, pixels.flip(3))]
    )
    assert matches.any(0).all() and matches.any(1).all()


def test_latents_resume_and_are_keyed_by_the_encoder(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(encoded, "GROUP_IMAGES", 10)
    data, vae, calls = load(shapes, DataConfig(cache_dir=tmp_path)), tiny_vae(), []

    def count_and_interrupt(*_):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt

    vae.encoder.register_forward_hook(count_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        encoded.cached_latents(data, vae, False, "no")
    expected = np.array(encoded.cached_latents(data, vae, False, "no"))
    assert np.array_equal(encoded.cached_latents(data, vae, False, "no"), expected) and len(calls) == 4 + 1
    [file] = tmp_path.glob("**/*.f16")
    file.write_bytes(file.read_bytes()[:100])
    assert np.array_equal(encoded.cached_latents(data, vae, False, "no"), expected)
    vae.encoder.conv_out.bias.data += 1
    assert not np.array_equal(encoded.cached_latents(data, vae, False, "no"), expected)
