"""The image cache against torchvision's ImageFolder with two workers: `python benchmarks/data.py`."""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import report, run
from PIL import Image

BATCH = 64


def write_images(folder: Path, count: int, size: tuple[int, int], suffix: str) -> Path:
    """Smooth colour with grain, which compresses about as photographs do."""
    rng = np.random.default_rng(0)
    grain = rng.integers(0, 16, (size[1], size[0], 3), np.uint8)
    for index in range(count):
        (folder / str(index % 10)).mkdir(parents=True, exist_ok=True)
        smooth = Image.fromarray(rng.integers(0, 240, (6, 6, 3), np.uint8)).resize(size, Image.Resampling.BILINEAR)
        Image.fromarray(np.asarray(smooth) + grain).save(folder / str(index % 10) / f"{index}{suffix}", quality=90)
    return folder


def measure_ours(folder: Path, side: int) -> dict[str, float]:
    import torch
    from mmdit_diffusers.data.batches import Batches, Samples

    from mmdit_diffusers.config.data import DataConfig
    from mmdit_diffusers.data.encoded import as_tensor
    from mmdit_diffusers.data.load import load

    flags, times = (
        DataConfig(resolution=[side], cache_dir=folder.with_name(f"{folder.name}-cache")),
        [time.perf_counter()],
    )
    for _ in ("build", "reopen"):
        data = load(folder, flags)
        times.append(time.perf_counter())
    samples = Samples(as_tensor(data.images), torch.arange(len(data)), torch.from_numpy(data.conditions))
    for _ in itertools.islice(Batches(samples, torch.device("cpu"), BATCH, range(BATCH)).starting_at(0), 1000):
        pass
    return {
        "first": times[1] - times[0],
        "reopen": times[2] - times[1],
        "rate": 1000 * BATCH / (time.perf_counter() - times[2]),
    }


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--count", type=int, default=50_000)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:  # in a process of its own, so that memory is its own
        who, folder, side = args.measure
        return print(json.dumps((measure_ours if who == "ours" else measure_peer)(Path(folder), int(side))))

    sets = [
        (args.count // 10, (32, 32), ".png", 32),
        (args.count, (32, 32), ".png", 32),
        (100, (4000, 3000), ".jpg", 256),
    ]
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for count, size, suffix, side in sets:
            folder = write_images(Path(scratch, str(count)), count, size, suffix)
            usages = [
                run(__file__, "--measure", who, folder, side, log=Path(scratch, "log")) for who in ("peer", "ours")
            ]
            peer, ours = (json.loads(usage.output[usage.output.rindex("{") :]) for usage in usages)
            rows.append(
                {
                    "images": f"{count:,} {suffix[1:]}, {size[0]} x {size[1]}",
                    "ImageFolder pass, s": peer["first"],
                    "caching, s": ours["first"],
                    "ratio": peer["first"] / ours["first"],
                    "reopening, s": ours["reopen"],
                    "batches, images/s": ours["rate"],
                    "batch ratio": ours["rate"] / peer["rate"],
                    "peak MB": max(usages[1].memory),
                }
            )
    report(rows, args.output_dir, "data")


if __name__ == "__main__":
    main()
