"""One ruler for our samples and the peers': `mmdit evaluate`'s features, or an outside judge."""

import argparse
import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import import_file

from mmdit_diffusers import hardware
from mmdit_diffusers.commands.loading import open_pipeline
from mmdit_diffusers.data.encoded import to_unit
from mmdit_diffusers.data.load import load
from mmdit_diffusers.evaluation import distances
from mmdit_diffusers.evaluation.features import Extractor, load_extractor
from mmdit_diffusers.evaluation.generation import generate_like
from mmdit_diffusers.flags import DataFlags

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Scorer:
    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--data", type=Path, help="labelled images; default: the bundled digits")
        parser.add_argument("--judge", type=Path, help="a script with Judge().score(images, labels), for MNIST")
        parser.add_argument("--features", default="dinov2", help="used without --judge")
        parser.add_argument("--feature_size", type=int)
        parser.add_argument("--num_samples", type=int, default=1000)
        parser.add_argument("--output_dir", type=Path, default=Path("runs/benchmarks"))

    def __init__(self, args: argparse.Namespace) -> None:
        self.data = load(args.data, DataFlags())
        self.rows = np.random.default_rng(0).permutation(len(self.data))[: args.num_samples]
        self.labels = torch.from_numpy(self.data.conditions[self.rows])
        self.judge = import_file(args.judge).Judge() if args.judge else None
        self.args, self.name = args, "judge" if self.judge else args.features

    @functools.cached_property
    def extractor(self) -> Extractor:
        return load_extractor(self.args.features, DEVICE, self.args.feature_size)

    def images(self, pixels: np.ndarray) -> dict[str, float]:
        """Score uint8 (N, H, W, C) images that were asked to show `self.labels`."""
        if self.judge:
            score = self.judge.score(to_unit(pixels), self.labels)
            return {"distance": score["fd"], "accuracy": score["accuracy"]}
        generated, real = self.extractor.features(pixels), self.extractor.cached_features(self.data, self.rows)
        accuracy, _ = distances.class_accuracy(generated, self.labels, real, self.labels, "").values()
        return {"distance": distances.frechet(generated, real), "accuracy": accuracy}

    def draw(self, folder: Path, **call: Any) -> np.ndarray:
        with hardware.autocast(DEVICE, hardware.choose_precision(DEVICE)):
            return generate_like(open_pipeline(str(folder), DEVICE), self.data, self.rows, seed=0, **call)

    def pipeline(self, folder: Path, **call: Any) -> dict[str, float]:
        return self.images(self.draw(folder, **call))
