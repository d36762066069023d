"""--streaming."""

import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import closing
from itertools import islice

import datasets
import numpy as np
import pytest
import torch
from helpers import assert_same_state, train
from layouts import png, tar, write
from shard_server import ShardServer

from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data import lanes, stream
from mmdit_diffusers.data.load import load
from mmdit_diffusers.errors import UserError
from mmdit_diffusers.recipe.schema import Batching
from mmdit_diffusers.tasks.encoding import build_source, pixel_samples

EACH = 20


def picture(number):
    return png(np.full((8, 8), number, np.uint8))


def shard(index, changes=()):
    numbers = range(index * EACH, (index + 1) * EACH)
    files = {f"{number:03}.png": picture(number) for number in numbers}
    return tar(files | {f"{number:03}.cls": str(number % 3) for number in numbers} | dict(changes))


SHARDS = {f"{index}.tar": shard(index) for index in range(4)}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(lanes, "PAUSES", [0] * 4)
    monkeypatch.setattr(stream, "HEAD_SAMPLES", 16)


@pytest.fixture
def server():
    with ShardServer(dict(SHARDS)) as server:
        yield server
        server.shutdown()


def source_of(data, rank=0, processes=1, states=None):
    unused = dict.fromkeys(Batching.__dataclass_fields__)
    batching = Batching(**unused | {"batch_size": 4, "seed": 0, "condition_dropout": 0, "noise_block": 256})
    source = build_source(pixel_samples(data), batching, torch.device("cpu"), rank, processes)
    if states:
        source.load_state_dict(json.loads(json.dumps(states)))
    return source


def numbers(source, steps):
    with closing(source.batches(0)) as batches:
        values = torch.cat([batch["data"][:, 0, 0, 0] for batch, _ in islice(batches, steps)])
    return ((values + 1) * 127.5).round().int().tolist()


@pytest.mark.parametrize(("shards", "processes"), [(4, 1), (3, 2), (1, 2)])
def test_every_sample_comes_about_equally_often_and_a_resumed_stream_goes_on(shards, processes, tmp_path):
    data = load(write(tmp_path, dict(islice(SHARDS.items(), shards))), DataConfig(streaming=True))
    whole = [numbers(source_of(data, rank, processes), 100) for rank in range(processes)]
    counts = Counter(number for part in whole for number in part)
    assert len(counts) == shards * EACH and max(counts.values()) - min(counts.values()) <= 3
    sources = [source_of(data, rank, processes) for rank in range(processes)]
    first = [numbers(source, 23) for source in sources]
    states = [source.state_dict() for source in sources]
    assert first[-1] + numbers(source_of(data, processes - 1, processes, states), 77) == whole[-1]
    assert len(set(numbers(source_of(data, 3, 4, states), 5))) > 2


def test_dropped_connections_change_nothing(server, tmp_path):
    remote = load(None, DataConfig(dataset_name=server.url + "/{0..3}.tar", streaming=True))
    local = load(write(tmp_path, SHARDS), DataConfig(streaming=True))
    assert remote.digest == local.digest and 0.7 < remote.total / (4 * EACH) < 1.3
    server.cuts = {"1.tar": [0, 15_000, 700], "2.tar": [20_480]}
    assert numbers(source_of(remote), 40) == numbers(source_of(local), 40) and not any(server.cuts.values())
    del server.files["3.tar"]
    with pytest.raises(UserError, match=r"Gave up on 3\.tar"):
        numbers(source_of(remote), 40)


def test_faults_are_named_and_passed_over_up_to_a_share(tmp_path, caplog):
    faulty = {"1.tar": shard(1, {"030.png": b"no", "031.json": "{", "032.cls": "7"}), "2.tar": SHARDS["2.tar"][:31_000]}
    data = load(write(tmp_path, SHARDS | faulty), DataConfig(streaming=True))
    assert set(numbers(source_of(data), 60)) == set(range(80)) - {30, 31, 32, *range(54, 60)}
    assert all(text in caplog.text for text in ("#030' is not an image", "#031' has text", "--class_names", "damaged"))
    assert load(tmp_path, DataConfig(streaming=True, class_names=list("0127"))).class_names == list("0127")
    with pytest.raises(UserError, match="too many"):
        numbers(source_of(load(tmp_path, DataConfig(streaming=True, max_skipped=0.001))), 60)


def test_a_decoder_that_is_killed_starts_again(tmp_path):
    data = load(write(tmp_path, SHARDS), DataConfig(streaming=True))
    route = source_of(data).route
    with closing(lanes.Lane(route, lanes.Position(0), depth=1)) as lane:
        lane.process.kill()
        lane.start()
        assert [lane.get() for _ in range(9)] == list(islice(route.parcels(lanes.Position(0)), 9))


def test_parquet_shards_of_a_hub_data_set(server, tmp_path):
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "dog", "elk"])})
    rows = {"image": [{"bytes": picture(number), "path": None} for number in range(30)], "label": [0] * 29 + [2]}
    datasets.Dataset.from_dict(rows, features).to_parquet(tmp_path / "a.parquet")
    content = (tmp_path / "a.parquet").read_bytes()
    server.files = {"train-0.parquet": content, "train-1.parquet": content, "test-0.parquet": content}
    script = """
from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data.load import load
data = load(None, DataConfig(dataset_name="me/set", streaming=True))
print(data.total, data.class_names)
"""
    environment = os.environ | {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home")}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=120)
    assert done.stdout.strip() == "60 ['cat', 'dog', 'elk']", done.stderr


def test_a_run_with_live_encoders_resumes_exactly_and_leaves_no_cache(captioned, t5, vae, tmp_path):
    flags = {"streaming": True, "text_encoder": t5, "vae": vae, "random_flip": True, "cache_dir": tmp_path / "cache"}
    whole = train(tmp_path / "whole", captioned, 6, checkpointing_steps=4, previews=True, **flags)
    resumed = train(tmp_path / "resumed", captioned, 6, resume_from_checkpoint=whole / "checkpoint-4", **flags)
    assert_same_state(whole, resumed)
    assert not (tmp_path / "cache").exists()
    with pytest.raises(SystemExit, match="Nothing can be held out of a stream"):
        train(tmp_path / "validated", captioned, validation_steps=2, **flags)
