"""Distances between a set of generated images and a set of real ones, given as features (N, D)."""

import torch
from torch import Tensor

from ..errors import require
from .features import Extractor
from .statistics import STANDARD, Statistics

KERNEL_SUBSET = 1000
KERNEL_SUBSETS = 20
NEIGHBOUR_BATCH = 1000
MOST_FOR_PAIRS = 1000


def frechet(generated: Tensor, real: Tensor) -> float:
    return Statistics.of(generated).frechet_distance(Statistics.of(real))


def frechet_name(extractor_name: str) -> str:
    return "FID" if extractor_name == STANDARD else f"Frechet distance ({extractor_name})"


def inception_score(generated: Tensor, extractor: Extractor) -> dict[str, float]:
    """Salimans et al. 2016, which only the standard Inception has. Its logits are taken without their bias."""
    if extractor.name != STANDARD or extractor.network is None:
        return {}
    logits = generated @ extractor.network.get_parameter("fc.weight").detach().cpu().T
    metrics = require("torch_fidelity.metric_isc", "eval").isc_features_to_metric(logits)
    return {"Inception score": metrics["inception_score_mean"]}


def kernel_distance(generated: Tensor, real: Tensor) -> float:
    kid = require("torch_fidelity.metric_kid", "eval")
    metrics = kid.kid_features_to_metric(
        generated[: KERNEL_SUBSETS * KERNEL_SUBSET].double(),  # its subsets hold no more
        real[: KERNEL_SUBSETS * KERNEL_SUBSET].double(),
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


def distances(
    generated: Tensor, real: Tensor, extractor_name: str, reference: Statistics | None = None
) -> dict[str, float]:
    """By their published names, which say whose features they are on. The Frechet distance is to any `reference`."""
    kernel_name = "KID" if extractor_name == STANDARD else f"Kernel distance ({extractor_name})"
    precision, recall = precision_and_recall(generated, real)
    return {
        frechet_name(extractor_name): Statistics.of(generated).frechet_distance(reference or Statistics.of(real)),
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
