"""Comparing generated images with real ones."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.cache import Dataset, to_picture
from ..data.encoded import as_tensor
from ..errors import UserError, require
from ..pretrained import load_whole
from .features import STANDARD

RIDGE = 0.03
NEIGHBOURS = 10
COPY_RATIO = 1 / 3  # after Yoon et al. 2023, who compare with the second nearest; duplicates in the data defeat that
CHUNK_VALUES = 2**24


def frechet(generated: Tensor, real: Tensor) -> float:
    fid = require("torch_fidelity.metric_fid", "eval")
    statistics = (fid.fid_features_to_statistics(features.double()) for features in (generated, real))
    return fid.fid_statistics_to_metric(*statistics, verbose=False)["frechet_inception_distance"]


def distances(generated: Tensor, real: Tensor, name: str) -> dict[str, float]:
    kid, prc = require("torch_fidelity.metric_kid", "eval"), require("torch_fidelity.metric_prc", "eval")
    subset = min(1000, len(generated), len(real))
    kernel = kid.kid_features_to_metric(
        generated.double(), real.double(), kid_subset_size=subset, kid_subsets=20, verbose=False
    )
    cover = prc.prc_features_to_metric(generated, real, save_cpu_ram=True, prc_batch_size=2000, verbose=False)
    return {
        "FID" if name == STANDARD else f"Frechet distance ({name})": frechet(generated, real),
        "KID" if name == STANDARD else f"Kernel distance ({name})": kernel["kernel_inception_distance_mean"],
        f"Precision ({name})": cover["precision"],
        f"Recall ({name})": cover["recall"],
    }


def class_accuracy(generated: Tensor, asked: Tensor, real: Tensor, labels: Tensor, name: str) -> dict[str, float]:
    """By a ridge classifier on the real features. Its leave-one-out accuracy shows how far it can be trusted."""
    mean, spread = real.mean(0), real.std(0).mean().clamp(min=1e-12)
    known, unknown = (F.pad((features - mean) / spread, (0, 1), value=1).double() for features in (real, generated))
    targets = F.one_hot(labels).double()
    solved = torch.linalg.solve(known.T @ known + RIDGE * len(known) * torch.eye(known.shape[1]), known.T)
    weights, leverage = solved @ targets, (known * solved.T).sum(1, keepdim=True)
    left_out = known @ weights - leverage * targets  # up to a positive factor for each image
    return {
        f"Class accuracy ({name})": ((unknown @ weights).argmax(1) == asked).float().mean().item(),
        f"Class accuracy of real images ({name})": (left_out.argmax(1) == labels).float().mean().item(),
    }


def nearest_training_images(pixels: np.ndarray, data: Dataset, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each image, the nearest in all of the data, and its distance as a share of the tenth nearest's."""
    images, length = data.images, min(4096, max(NEIGHBOURS, CHUNK_VALUES // pixels[0].size))
    found = []
    for first in range(0, len(pixels), length):
        queries = as_tensor(pixels[first : first + length]).to(device).flatten(1) / 255
        best, rows = queries.new_empty(len(queries), 0), queries.new_empty(len(queries), 0, dtype=torch.long)
        for start in range(0, len(images), length):
            chunk = as_tensor(images[start : start + length]).to(device).flatten(1) / 255
            near, places = torch.cdist(queries, chunk).topk(min(NEIGHBOURS, len(chunk)), largest=False)
            best, order = torch.cat([best, near], 1).topk(min(NEIGHBOURS, start + len(chunk)), largest=False)
            rows = torch.cat([rows, places + start], 1).gather(1, order)
        found.append((rows[:, 0].cpu(), (best[:, 0] / best[:, -1].clamp(min=1e-6)).cpu()))
    return torch.cat([rows for rows, _ in found]), torch.cat([ratios for _, ratios in found])


class ClipScorer:
    """Hessel et al. 2021, as torchmetrics reports it: 100 times the cosine of image and caption."""

    def __init__(self, source: str, device: torch.device) -> None:
        transformers = require("transformers", "eval")
        try:
            self.model = load_whole(transformers.CLIPModel, source).to(device)
            self.processor = transformers.CLIPProcessor.from_pretrained(source)
        except OSError as error:
            raise UserError(f"Could not load --clip_model {source}: {error}") from error

    @torch.no_grad()
    def score(self, pixels: np.ndarray, captions: list[str]) -> float:
        # torchmetrics' CLIPScore takes the features for tensors, which in transformers 5 they no longer are.
        similarity = require("torchmetrics.regression", "eval").CosineSimilarity(reduction="mean")
        limit = self.model.config.text_config.max_position_embeddings
        for start in range(0, len(pixels), 50):
            images = [to_picture(image).convert("RGB") for image in pixels[start : start + 50]]
            options: dict[str, Any] = {"padding": True, "truncation": True, "max_length": limit, "return_tensors": "pt"}
            output = self.model(
                **self.processor(text=captions[start : start + 50], images=images, **options).to(self.model.device)
            )
            similarity.update(output.image_embeds.cpu(), output.text_embeds.cpu())
        return max(0.0, 100 * similarity.compute().item())
