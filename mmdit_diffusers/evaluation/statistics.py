"""The mean and covariance of features, from which a Frechet distance follows, and their usual file."""

import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError, require
from ..storage import atomically

STANDARD = "inception"  # the name of the features that FID is defined on
ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Statistics:
    mean: np.ndarray  # (D,) float64
    covariance: np.ndarray  # (D, D) float64

    @classmethod
    def of(cls, features: Tensor) -> Self:
        return cls.of_batches(features.split(ROWS_AT_ONCE))

    @classmethod
    def of_batches(cls, batches: Iterable[Tensor]) -> Self:
        """Of batches (B, D), of which only one is in memory at a time."""
        count = 0
        total = products = torch.zeros((), dtype=torch.float64)
        for batch in batches:
            features = batch.double()
            count += len(features)
            total = total + features.sum(dim=0)
            products = products + features.T @ features
        mean = total / count
        covariance = (products - count * torch.outer(mean, mean)) / (count - 1)
        return cls(mean.numpy(), covariance.numpy())

    @classmethod
    def read(cls, path: Path, features: str) -> Self:
        """An npz with `mu` and `sigma`, as pytorch-fid, EDM and ADM write it. Only ours names its features."""
        try:
            with np.load(path) as arrays:
                mean = arrays["mu"].astype(np.float64)
                covariance = arrays["sigma"].astype(np.float64)
                stored_features = str(arrays.get("features", STANDARD))
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(f"--reference {path} is no npz file with the arrays mu and sigma.") from error
        if stored_features != features:
            remedy = "choose those with --features and --feature_size"
            raise UserError(f"--reference {path} is of the features {stored_features}, not {features}; {remedy}.")
        is_finite = np.isfinite(mean).all() and np.isfinite(covariance).all()
        if mean.ndim != 1 or covariance.shape != 2 * mean.shape or not is_finite:
            raise UserError(f"--reference {path} needs finite arrays, mu shaped (D,) and sigma shaped (D, D).")
        return cls(mean, covariance)

    def write(self, path: Path, features: str) -> None:
        with atomically(path) as partial, partial.open("wb") as file:
            np.savez(file, mu=self.mean, sigma=self.covariance, features=features)

    def frechet_distance(self, other: "Statistics") -> float:
        fid = require("torch_fidelity.metric_fid", "eval")
        first, second = ({"mu": each.mean, "sigma": each.covariance} for each in (self, other))
        return fid.fid_statistics_to_metric(first, second, verbose=False)["frechet_inception_distance"]
