"""What else users wait for: each command from its start to its exit, on a small and a large input."""

import argparse
import itertools
import os
from pathlib import Path

import numpy as np
from harness import ROOT, report, run, words
from PIL import Image
from scoring import Scorer

COLOURS = ("red", "green", "blue")
TRAINING_STEPS = 50


def write_photos(folder: Path, count: int, side: int) -> Path:
    """Smooth random JPEGs, each with its own caption."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for index, colour in zip(range(count), itertools.cycle(COLOURS)):
        picture = Image.fromarray(rng.integers(0, 256, (8, 8, 3), dtype=np.uint8))
        picture.resize((side, side), Image.Resampling.BICUBIC).save(folder / f"{index}.jpg")
        (folder / f"{index}.txt").write_text(f"a {colour} cloud, number {index} of a long and quiet series")
    return folder


def waiting(args: argparse.Namespace, scorer: Scorer) -> None:
    folder, rows = args.output_dir / "waiting", []
    os.environ["MMDIT_CACHE"] = str(folder / "cache")  # cold at the start
    digits = ROOT / "pretrained" / "mnist"

    def timed(what: str, *command: object, **flags: object) -> None:
        program = ("-c", "from mmdit_diffusers.cli import main; main()")
        usage = run(*program, *command, *words(**flags), log=folder / f"{len(rows)}.log")
        rows.append({"what": what, "seconds": usage.seconds, "peak MB": max(usage.memory)})

    def train(what: str, steps: int, **flags: object) -> None:
        output = folder / f"run-{len(rows)}"
        timed(what, "train", output_dir=output, max_train_steps=steps, previews=False, **flags)

    timed("--help", "--help")
    train("train, one step, --data", 1, train_data_dir=args.data)
    vae = folder / f"run-{len(rows)}"
    small, large = write_photos(folder / "small", 100, 64), write_photos(folder / "large", 5000, 256)
    train("train a VAE, one step, 100 JPEGs", 1, train_data_dir=small, objective="vae")
    for count, photos in [(100, small), (5000, large)]:
        flags = {
            "train_data_dir": photos,
            "text_encoder": args.text_encoder,
            "vae": vae,
            "preset": "micro",
            "resolution": 64,
        }
        train(f"train with text and latents, one step, {count:,} JPEGs", 1, **flags)
    train("the same, cached", 1, **flags)
    train(f"the same, {TRAINING_STEPS} more steps", 1 + TRAINING_STEPS, **flags)
    for count in (1, 1000):
        timed(f"sample {count:,}", "sample", digits, class_labels=7, num_images=count, output=folder / f"drawn-{count}")
    timed("classify 1", "classify", digits, folder / "drawn-1" / "00000.png")
    timed("classify 1,000", "classify", digits, data=args.data, num_samples=1000)
    features = {"features": args.features, "feature_size": args.feature_size, "output_dir": folder / "evaluation"}
    for count in (100, 1000):
        timed(f"evaluate {count:,}", "evaluate", digits, data=args.data, num_samples=count, **features)
    report(rows, args.output_dir, "waiting")
