"""The image cache against torchvision's ImageFolder with two workers: `python benchmarks/data.py`."""

import argparse
import itertools
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import report, run
from PIL import Image

BATCH = 64
BATCHES = 1000


def write_images(folder: Path, count: int, size: tuple[int, int], suffix: str) -> Path:
    """Smooth colour with grain, which compresses about as photographs do."""
    rng = np.random.default_rng(0)
    grain = rng.integers(0, 16, (size[1], size[0], 3), np.uint8)
    for index in range(count):
        (folder / str(index % 10)).mkdir(parents=True, exist_ok=True)
        smooth = Image.fromarray(rng.integers(0, 240, (6, 6, 3), np.uint8)).resize(size, Image.Resampling.BILINEAR)
        Image.fromarray(np.asarray(smooth) + grain).save(folder / str(index % 10) / f"{index}{suffix}", quality=90)
    return folder


def cpu_seconds() -> float:
    """Of this process and of its finished workers. Other work on the machine hardly changes it."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def measure_caching(path: Path, side: int) -> dict[str, float]:
    """Also runs on earlier versions of the package, for a comparison side by side."""
    from mmdit_diffusers.config.data import DataConfig
    from mmdit_diffusers.data.load import load

    with tempfile.TemporaryDirectory() as cache:
        flags = DataConfig(resolution=[side], cache_dir=Path(cache))
        start_cpu = cpu_seconds()
        start = time.perf_counter()
        load(path, flags)
        built = time.perf_counter()
        cpu = cpu_seconds() - start_cpu
        load(path, flags)
        return {"first": built - start, "cpu": cpu, "reopen": time.perf_counter() - built}


def measure_batches(folder: Path, side: int) -> dict[str, float]:
    import torch

    from mmdit_diffusers.config.data import DataConfig
    from mmdit_diffusers.data.encoded import as_tensor
    from mmdit_diffusers.data.fields import Labels, Pixels
    from mmdit_diffusers.data.load import load
    from mmdit_diffusers.data.source import BatchSource, Samples

    data = load(folder, DataConfig(resolution=[side], cache_dir=folder.with_name("cache")))
    labels = Labels(torch.from_numpy(data.conditions), null_id=len(data.class_names))
    samples = Samples({"data": Pixels(as_tensor(data.images)), "labels": labels}, torch.arange(len(data)))
    source = BatchSource(samples, torch.device("cpu"), BATCH, range(BATCH))
    start = time.perf_counter()
    for _ in itertools.islice(source.batches(0), BATCHES):
        pass
    return {"rate": BATCHES * BATCH / (time.perf_counter() - start)}


def measure_peer(folder: Path, side: int) -> dict[str, float]:
    from torch.utils.data import DataLoader
    from torchvision import datasets, transforms

    start = time.perf_counter()
    steps = transforms.Compose([transforms.Resize(side), transforms.CenterCrop(side), transforms.ToTensor()])
    data = datasets.ImageFolder(folder, steps)
    for _ in DataLoader(data, min(BATCH, len(data) // 8), shuffle=True, num_workers=2):
        pass
    seconds = time.perf_counter() - start
    return {"first": seconds, "rate": len(data) / seconds}


MEASUREMENTS = {"peer": measure_peer, "caching": measure_caching, "batches": measure_batches}


def measure_apart(what: str, path: Path, side: int) -> dict[str, float]:
    """In a process of its own, so that its memory is its own."""
    usage = run(__file__, "--measure", what, path, side, log=path.with_name("log"))
    return json.loads(usage.output[usage.output.rindex("{") :]) | {"memory": max(usage.memory)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--count", type=int, default=50_000)
    parser.add_argument("--photos", type=int, default=100)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        what, path, side = args.measure
        print(json.dumps(MEASUREMENTS[what](Path(path), int(side))))
        return

    sets = [
        (args.count // 10, (32, 32), ".png", 32),
        (args.count, (32, 32), ".png", 32),
        (args.photos, (4000, 3000), ".jpg", 256),
    ]
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for count, size, suffix, side in sets:
            folder = write_images(Path(scratch, f"{count}-{suffix[1:]}"), count, size, suffix)
            archive = Path(shutil.make_archive(str(folder), "zip", folder))
            peer = measure_apart("peer", folder, side)
            ours = measure_apart("caching", folder, side)
            zipped = measure_apart("caching", archive, side)
            batches = measure_apart("batches", folder, side)
            rows.append(
                {
                    "images": f"{count:,} {suffix[1:]}, {size[0]} x {size[1]}",
                    "ImageFolder pass, s": peer["first"],
                    "caching, s": ours["first"],
                    "ratio": peer["first"] / ours["first"],
                    "caching, CPU s": ours["cpu"],
                    "zip, CPU ratio": zipped["cpu"] / ours["cpu"],
                    "reopening, s": ours["reopen"],
                    "batches, images/s": batches["rate"],
                    "batch ratio": batches["rate"] / peer["rate"],
                    "peak MB": ours["memory"],
                }
            )
    report(rows, args.output_dir, "data")


if __name__ == "__main__":
    main()
