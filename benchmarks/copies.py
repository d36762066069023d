"""What the copy measure finds, what it wrongly flags, and what it costs.

    python benchmarks/copies.py --data TRAIN [--held_out TEST] [--resolution 32] [--vae ID] [--pipelines RUN ...]
    python benchmarks/copies.py --speed 60000

Each line is the share of a set of pictures that counts as copies of TRAIN. A sheet of its most suspect pictures, each
left of its nearest training picture, goes to --output_dir.
"""

import argparse
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torchvision.transforms.v2.functional import gaussian_blur

from mmdit_diffusers.cli.loading import open_pipeline
from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data.cache import Dataset
from mmdit_diffusers.data.encoded import to_unit
from mmdit_diffusers.data.load import load, load_split
from mmdit_diffusers.evaluation.copies import CopyDetector
from mmdit_diffusers.evaluation.generation import generate_like
from mmdit_diffusers.evaluation.reporting import nearest_sheet
from mmdit_diffusers.pretrained import load_vae

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CHECKPOINTS = 8
CHECKPOINT_SAMPLES = 128
VAE_PICTURES = 64

Case = tuple[str, np.ndarray]  # a name, and uint8 pictures (N, H, W, C)


def to_bytes(images: torch.Tensor) -> np.ndarray:
    """From (N, C, H, W) in [0, 1]."""
    return (images.clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()


def some_rows(data: Dataset, count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(len(data))[:count]


def blurred(pixels: np.ndarray, sigma: float) -> np.ndarray:
    side = 2 * round(3 * sigma) + 1
    return to_bytes(gaussian_blur(to_unit(pixels), [side, side], [sigma, sigma]))


def noisy(pixels: np.ndarray, grey_levels: float) -> np.ndarray:
    images = to_unit(pixels)
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    return to_bytes(images + noise * grey_levels / 255)


def shifted(pixels: np.ndarray, down: int, across: int) -> np.ndarray:
    padded = np.pad(pixels, [(0, 0), (down, 0), (across, 0), (0, 0)], "reflect")
    return padded[:, : pixels.shape[1], : pixels.shape[2]]


@torch.no_grad()
def reconstructed(pixels: np.ndarray, source: str) -> np.ndarray:
    vae = load_vae(source).to(DEVICE)
    batches = [vae(batch.to(DEVICE) * 2 - 1).sample for batch in to_unit(pixels).split(8)]
    return to_bytes((torch.cat(batches) + 1) / 2)


def known_copies(training: np.ndarray, vae: str | None) -> Iterator[Case]:
    """All of these should be found."""
    yield "training, mirrored", training[:, :, ::-1]
    yield "training, shifted by 1 and 2 pixels", shifted(training, 1, 2)
    yield "training, mirrored and shifted by 4 and 3", shifted(training[:, :, ::-1], 4, 3)
    yield "training, blurred by 0.7 pixels", blurred(training, 0.7)
    yield "training, noise of 12 grey levels", noisy(training, 12)
    if vae:
        yield "training, through the VAE", reconstructed(training[:VAE_PICTURES], vae)


def new_pictures(held_out: np.ndarray) -> Iterator[Case]:
    """None of these should be flagged, unless the training set has the same picture."""
    yield "held out", held_out
    yield "held out, blurred by 0.6 pixels", blurred(held_out, 0.6)
    yield "held out, blurred by 3 pixels", blurred(held_out, 3)


def cases(args: argparse.Namespace, config: DataConfig, data: Dataset) -> Iterator[Case]:
    yield from known_copies(data.images[some_rows(data, args.num_real)], args.vae)
    if args.held_out:
        held_out: Dataset | None = load(args.held_out, config)
    else:
        held_out = load_split(args.data, config, held_out=True)
    if held_out is not None:
        yield from new_pictures(held_out.images[some_rows(held_out, args.num_real)])
    rows = np.resize(some_rows(data, args.num_samples), args.num_samples)
    for folder in args.pipelines:
        yield f"samples of {folder.name}", generate_like(open_pipeline(str(folder), DEVICE), data, rows, seed=0)


def measure_shares(args: argparse.Namespace) -> None:
    config = DataConfig(resolution=args.resolution)
    data = load(args.data, config)
    detector = CopyDetector(data.images, DEVICE)
    args.output_dir.mkdir(parents=True, exist_ok=True)
    print(data.summary())
    for name, pictures in cases(args, config, data):
        copies = detector.find(pictures)
        print(f"{copies.share:7.1%} of {len(pictures):5,}  {name}", flush=True)
        path = args.output_dir / re.sub(r"\W+", "-", name)
        nearest_sheet(pictures, data.images, copies).save(path.with_suffix(".png"))
        np.save(path.with_suffix(".npy"), pictures)


def measure_speed(count: int, side: int) -> None:
    """On a memory map of random colour pictures. What the pictures show hardly changes the time."""
    rng = np.random.default_rng(0)
    shape = (side, side, 3)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "images.u8")
        with path.open("wb") as file:
            for _ in range(count):
                file.write(rng.bytes(side * side * 3))
        images = np.memmap(path, np.uint8, "r", shape=(count, *shape))
        samples = rng.integers(0, 256, (CHECKPOINTS, CHECKPOINT_SAMPLES, *shape), dtype=np.uint8)

        start = time.process_time()
        detector = CopyDetector(images, DEVICE)
        ready = time.process_time()
        for batch in samples:
            detector.find(batch)
        each_call = (time.process_time() - ready) / CHECKPOINTS

    megabytes = (detector.index.keys.nbytes + detector.index.rows.nbytes) / 1e6
    print(f"{count:,} pictures of {side} x {side}, on {DEVICE} with {torch.get_num_threads()} threads:")
    print(f"  set-up {ready - start:.2f} CPU seconds, {CHECKPOINT_SAMPLES} samples {each_call:.2f}")
    print(f"  the index holds {megabytes:.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="the training pictures; default: the bundled digits")
    parser.add_argument("--held_out", type=Path, help="other real pictures; default: the data's test split")
    parser.add_argument("--resolution", type=int, nargs="+", default=[], help="as in training")
    parser.add_argument("--vae", help="also reconstruct training pictures with this autoencoder")
    parser.add_argument("--pipelines", type=Path, nargs="+", default=[], help="runs or checkpoints trained on --data")
    parser.add_argument("--num_real", type=int, default=1000)
    parser.add_argument("--num_samples", type=int, default=500)
    parser.add_argument("--speed", type=int, metavar="PICTURES", help="only time the measure, on a set of this size")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/benchmarks/copies"))
    args = parser.parse_args()
    if args.speed:
        measure_speed(args.speed, side=args.resolution[0] if args.resolution else 32)
    else:
        measure_shares(args)


if __name__ == "__main__":
    main()
