"""Streamed shards and aspect buckets against the plain cache.

python benchmarks/streaming.py memory
python benchmarks/streaming.py rate --preset small
python benchmarks/streaming.py buckets --data FLOWERS --preset tiny
"""

import argparse
import contextlib
import io
import itertools
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from harness import ROOT, report
from PIL import Image

from mmdit_diffusers import train
from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data.load import load
from mmdit_diffusers.data.source import BatchSource
from mmdit_diffusers.data.stream_source import StreamSource
from mmdit_diffusers.tasks.encoding import pixel_samples
from mmdit_diffusers.tasks.generation import GenerationTask

SHARD_IMAGES = 2000
SIDE = 32
BATCH = 250
WARM_STEPS = 2
REPORTS = 10


def make_shard() -> bytes:
    """Smooth colour with grain, in ten classes."""
    rng = np.random.default_rng(0)
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for index in range(SHARD_IMAGES):
            smooth = Image.fromarray(rng.integers(0, 240, (4, 4, 3), np.uint8)).resize((SIDE, SIDE))
            grainy = np.asarray(smooth) + rng.integers(0, 8, (SIDE, SIDE, 3), np.uint8)
            Image.fromarray(grainy).save(image := io.BytesIO(), "jpeg")
            for suffix, content in (("jpg", image.getvalue()), ("cls", b"%d" % (index % 10))):
                member = tarfile.TarInfo(f"{index}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def serve(shard: bytes, images: int) -> str:
    """The same shard under many names. Returns the pattern of their URLs."""
    sys.path.append(str(ROOT / "tests" / "data"))
    from shard_server import ShardServer

    count = images // SHARD_IMAGES
    server = ShardServer({f"{index}.tar": shard for index in range(count)})
    return f"{server.url}/{{0..{count - 1}}}.tar"


def family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds() -> float:
    """Of this process, whose threads are also the server, and of its decoders."""
    return sum(sum(process.cpu_times()[:2]) for process in family())


def memory(args: argparse.Namespace) -> list[dict[str, object]]:
    """All the images as batches, with no model."""
    urls = serve(make_shard(), args.images)
    start = cpu_seconds()
    data = load(None, DataConfig(dataset_name=urls, streaming=True))
    cpu = torch.device("cpu")
    source = StreamSource(pixel_samples(data), lambda some: BatchSource(some, cpu, BATCH, range(BATCH)), 0, 1)
    rows = []
    steps = args.images // BATCH
    with contextlib.closing(source.batches(0)) as batches:
        for step, _ in enumerate(itertools.islice(batches, steps), 1):
            if step == 1 or step % (steps // REPORTS) == 0:
                megabytes = sum(process.memory_full_info().uss for process in family()) / 1e6
                rows.append({"images": step * BATCH, "own MB": megabytes, "CPU s": cpu_seconds() - start})
                print(rows[-1], flush=True)
    return rows


def training_rate(name: str, args: argparse.Namespace, **flags: object) -> dict[str, object]:
    """From one step's batch to a later one's, so without the start and the last checkpoint."""
    marks = []
    draw = GenerationTask.draw

    def timed_draw(*arguments: object) -> object:
        marks.append((time.perf_counter(), cpu_seconds()))
        return draw(*arguments)

    GenerationTask.draw = timed_draw
    with tempfile.TemporaryDirectory() as output:
        shared = {"preset": args.preset, "train_batch_size": args.batch, "resolution": SIDE, "augment": 0}
        train(output_dir=output, max_train_steps=WARM_STEPS + args.steps + 1, previews=False, **shared, **flags)
    GenerationTask.draw = draw
    seconds, cpu = np.subtract(marks[-1], marks[-1 - args.steps])
    images = args.steps * args.batch
    return {"data": name, "images/s": images / seconds, "images/CPU s": images / cpu}


def rate(args: argparse.Namespace) -> list[dict[str, object]]:
    shard = make_shard()
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "0.tar")).write_bytes(shard)
        cached = training_rate("cached", args, train_data_dir=path, cache_dir=Path(scratch, "cache"))
    return [cached, training_rate("streamed", args, dataset_name=serve(shard, args.images), streaming=True)]


def buckets(args: argparse.Namespace) -> list[dict[str, object]]:
    square = training_rate("square", args, train_data_dir=args.data)
    return [square, training_rate("buckets", args, train_data_dir=args.data, aspect_buckets=True)]


def main() -> None:
    measurements = {"memory": memory, "rate": rate, "buckets": buckets}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=measurements)
    parser.add_argument("--data", type=Path, help="photographs of mixed shapes, for buckets")
    parser.add_argument("--images", type=int, default=1_000_000)
    parser.add_argument("--preset", default="small")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/benchmarks"))
    args = parser.parse_args()
    report(measurements[args.what](args), args.output_dir, f"streaming-{args.what}")


if __name__ == "__main__":
    main()
