"""The same two rulers for our samples and the peers': a judge, and `mmdit evaluate`'s features."""

import argparse
import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import import_file
from judge import Judge

from mmdit_diffusers import hardware
from mmdit_diffusers.cli.loading import open_pipeline
from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data.encoded import to_unit
from mmdit_diffusers.data.load import load
from mmdit_diffusers.evaluation import distances
from mmdit_diffusers.evaluation.features import Extractor, load_extractor
from mmdit_diffusers.evaluation.generation import generate_like

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PRECISION = hardware.choose_precision(DEVICE)


class Scorer:
    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--data", type=Path, help="labelled images; default: the bundled digits")
        parser.add_argument(
            "--judge", type=Path, help="a script with Judge().score(images, labels); default: train one"
        )
        parser.add_argument("--features", default="dinov2", help="as in `mmdit evaluate`")
        parser.add_argument("--feature_size", type=int)
        parser.add_argument("--num_samples", type=int, default=1000)
        parser.add_argument("--output_dir", type=Path, default=Path("runs/benchmarks"))

    def __init__(self, args: argparse.Namespace) -> None:
        self.data = load(args.data, DataConfig())
        self.rows = np.random.default_rng(0).permutation(len(self.data))[: args.num_samples]
        self.labels = torch.from_numpy(self.data.conditions[self.rows])
        self.args = args

    @functools.cached_property
    def judge(self) -> Any:
        return import_file(self.args.judge).Judge() if self.args.judge else Judge(self.data)

    @functools.cached_property
    def extractor(self) -> Extractor:
        return load_extractor(self.args.features, DEVICE, self.args.feature_size)

    def images(self, pixels: np.ndarray) -> dict[str, float]:
        """Score uint8 (N, H, W, C) images that were asked to show `self.labels`."""
        score = self.judge.score(to_unit(pixels), self.labels)
        return {"distance": score["fd"], "accuracy": score["accuracy"]}

    def feature_distance(self, pixels: np.ndarray) -> float:
        return distances.frechet(self.extractor.features(pixels), self.extractor.cached_features(self.data, self.rows))

    def draw(self, folder: Path, **call: Any) -> np.ndarray:
        pipe = open_pipeline(str(folder), DEVICE)
        with hardware.autocast(DEVICE, PRECISION):
            return generate_like(pipe, self.data, self.rows, seed=0, **call)
