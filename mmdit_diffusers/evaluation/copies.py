"""Which samples are copies of training pictures.

A copy is much closer to one training picture than to the others that resemble it. Judging by that ratio, and not by a
fixed distance, is what lets digits and icons look alike without being copies (after Carlini et al. 2023).
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .likeness import aligned_distances, detail
from .search import PictureIndex, read_chunks

COPY_RATIO = 0.5
MAX_COPY_SHARE = 0.02  # a model with more copies than this among its samples counts as copying
RIVAL_RANK = 6
# Pictures are versions of one another within this share of the set's usual distance, or within the least distance.
VERSION_SHARE = 0.2
LEAST_VERSION_DISTANCE = 0.1
USUAL_PICTURES = 32
BATCH_SIZE = 128


@dataclass(frozen=True)
class Copies:
    """One entry for each sample."""

    nearest_rows: np.ndarray  # the training row that it resembles most
    distance_ratios: np.ndarray  # its distance to that picture over that to a rival: 0 is exact, near 1 is new

    @property
    def is_copy(self) -> np.ndarray:
        return self.distance_ratios < COPY_RATIO

    @property
    def share(self) -> float:
        return float(self.is_copy.sum() / max(len(self.is_copy), 1))


class CopyDetector:
    """Finds copies of uint8 training pictures (N, H, W, C), which may be a read-only memory map."""

    def __init__(self, images: np.ndarray, device: torch.device | str = "cpu") -> None:
        self.images = images
        self.device = torch.device(device)
        with torch.autocast(self.device.type, enabled=False):
            self.index = PictureIndex(images, self.device)
            self.version_distance = max(VERSION_SHARE * self.usual_distance(), LEAST_VERSION_DISTANCE)

    def find(self, samples: np.ndarray) -> Copies:
        """Judge uint8 samples (M, H, W, C). Each one's verdict is independent of the others."""
        if samples.dtype != np.uint8 or samples.shape[1:] != self.images.shape[1:]:
            raise ValueError(f"Samples must be uint8 {self.images.shape[1:]}, not {samples.dtype} {samples.shape[1:]}.")
        nearest_rows = np.empty(len(samples), np.int64)
        ratios = np.empty(len(samples), np.float32)
        with torch.autocast(self.device.type, enabled=False):
            for start in range(0, len(samples), BATCH_SIZE):
                batch = slice(start, start + BATCH_SIZE)
                nearest_rows[batch], ratios[batch] = self.judge(samples[batch])
        return Copies(nearest_rows, ratios)

    def judge(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's nearest training row, and its distance ratio."""
        pixels = torch.tensor(np.ascontiguousarray(samples), device=self.device)
        rows = np.sort(self.index.candidates(pixels), axis=1)  # (B, K)
        candidates = self.detail_of(rows)
        distances = aligned_distances(pixels, candidates).cpu().numpy()  # (B, K)
        distances[:, 1:][rows[:, 1:] == rows[:, :-1]] = 1  # a picture that was found twice counts once

        nearest_rows = rows[np.arange(len(rows)), distances.argmin(axis=1)]
        nearest_pixels = torch.tensor(self.images[nearest_rows], device=self.device)
        is_version = aligned_distances(nearest_pixels, candidates).cpu().numpy() < self.version_distance
        return nearest_rows, distances.min(axis=1) / rival_distances(distances, is_version)

    def detail_of(self, rows: np.ndarray) -> Tensor:
        """(B, K, C, GRID, GRID), for training rows (B, K). Each picture is read once."""
        needed, places = np.unique(rows, return_inverse=True)
        details = torch.cat([detail(chunk) for chunk in read_chunks(self.images, needed, self.device)])
        return details[torch.from_numpy(places).to(self.device)]

    def usual_distance(self) -> float:
        """Between two training pictures taken at random."""
        rows = self.index.rows[:USUAL_PICTURES]
        pixels = torch.tensor(self.images[rows], device=self.device)
        others = self.detail_of(np.tile(rows, (len(rows), 1)))
        return aligned_distances(pixels, others).median().item()


def rival_distances(distances: np.ndarray, is_version: np.ndarray) -> np.ndarray:
    """(B,): how near each sample is to pictures that it is not a copy of, from its distances (B, K) to candidates.

    The rival is some way down the ranks, since a picture may have a few crops or edits beside it, and it is never a
    mere version of the nearest. Where the set has no such picture, it is an unrelated one, at distance 1.
    """
    padded = np.pad(distances, [(0, 0), (0, RIVAL_RANK)], constant_values=1)
    ranked = np.sort(padded, axis=1)[:, RIVAL_RANK - 1]
    nearest_other = np.where(is_version, 1, distances).min(axis=1)
    return np.maximum(ranked, nearest_other).clip(min=1e-6)
