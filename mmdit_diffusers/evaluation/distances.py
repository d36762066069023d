"""Distances between a set of generated images and a set of real ones, given as features (N, D)."""

import torch
from torch import Tensor

from ..errors import require
from .features import STANDARD

KERNEL_SUBSET = 1000
KERNEL_SUBSETS = 20
NEIGHBOUR_BATCH = 1000
MOST_FOR_PAIRS = 1000


def frechet(generated: Tensor, real: Tensor) -> float:
    fid = require("torch_fidelity.metric_fid", "eval")
    generated_statistics = fid.fid_features_to_statistics(generated.double())
    real_statistics = fid.fid_features_to_statistics(real.double())
    metrics = fid.fid_statistics_to_metric(generated_statistics, real_statistics, verbose=False)
    return metrics["frechet_inception_distance"]


def kernel_distance(generated: Tensor, real: Tensor) -> float:
    kid = require("torch_fidelity.metric_kid", "eval")
    metrics = kid.kid_features_to_metric(
        generated.double(),
        real.double(),
        kid_subset_size=min(KERNEL_SUBSET, len(generated), len(real)),
        kid_subsets=KERNEL_SUBSETS,
        verbose=False,
    )
    return metrics["kernel_inception_distance_mean"]


def precision_and_recall(generated: Tensor, real: Tensor) -> tuple[float, float]:
    prc = require("torch_fidelity.metric_prc", "eval")
    metrics = prc.prc_features_to_metric(
        generated, real, save_cpu_ram=True, prc_batch_size=NEIGHBOUR_BATCH, verbose=False
    )
    return metrics["precision"], metrics["recall"]


def distances(generated: Tensor, real: Tensor, extractor_name: str) -> dict[str, float]:
    """By their published names, which say whose features they were measured on."""
    frechet_name = f"Frechet distance ({extractor_name})"
    kernel_name = f"Kernel distance ({extractor_name})"
    if extractor_name == STANDARD:
        frechet_name = "FID"
        kernel_name = "KID"
    precision, recall = precision_and_recall(generated, real)
    return {
        frechet_name: frechet(generated, real),
        kernel_name: kernel_distance(generated, real),
        f"Precision ({extractor_name})": precision,
        f"Recall ({extractor_name})": recall,
    }


def mean_spacing(features: Tensor) -> float:
    """The mean distance between two different members of a set of at least two."""
    features = features[:MOST_FOR_PAIRS].double()
    pairs = len(features) * (len(features) - 1)
    return torch.cdist(features, features).fill_diagonal_(0).sum().item() / pairs


def energy_distance(generated: Tensor, real: Tensor) -> float:
    """Szekely and Rizzo's, estimated without bias: unlike a Frechet distance, it does not grow as the sets shrink."""
    across = torch.cdist(generated[:MOST_FOR_PAIRS].double(), real[:MOST_FOR_PAIRS].double()).mean().item()
    return 2 * across - mean_spacing(generated) - mean_spacing(real)
