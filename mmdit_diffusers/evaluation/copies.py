"""Which samples are copies of training pictures.

A copy is much closer to one training picture than to its rival, the nearest that is a different picture. Judging by
that ratio, and not by a fixed distance, is what lets digits and icons look alike without being copies.
"""

from dataclasses import dataclass

import numpy as np
import torch

from .likeness import Likeness
from .precision import full_float32
from .search import PictureIndex, read_chunks, to_device

COPY_RATIO = 0.5
UNRELATED = 1.0  # the distance of pictures with nothing in common; it stands in for rivals that a small set lacks
# Pictures are versions of one another within this share of the set's usual distance, or within the least distance.
VERSION_SHARE = 0.2
LEAST_VERSION_DISTANCE = 0.1
USUAL_PICTURES = 32
SEARCH_BATCH = 128
ALIGN_BATCH = 8  # the shifted views of this many pictures stay in a CPU's cache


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
    """Finds copies of stored training pictures (N, H, W, C), which may be a read-only memory map."""

    def __init__(self, images: np.ndarray, device: torch.device | str = "cpu", alpha: bool = False) -> None:
        self.images = images
        self.device = torch.device(device)
        with full_float32(self.device):
            self.likeness = Likeness(images.shape[1], images.shape[2], self.device, alpha)
            self.index = PictureIndex(images, self.likeness, self.device)
            self.version_distance = max(VERSION_SHARE * self.usual_distance(), LEAST_VERSION_DISTANCE)

    def find(self, samples: np.ndarray) -> Copies:
        """Judge stored samples (M, H, W, C). Each one's verdict is independent of the others."""
        if samples.shape[1:] != self.images.shape[1:]:
            raise ValueError(f"Samples must be {self.images.shape[1:]}, not {samples.shape[1:]}.")
        nearest_rows = np.empty(len(samples), np.int64)
        ratios = np.empty(len(samples), np.float32)
        with full_float32(self.device):
            for start in range(0, len(samples), SEARCH_BATCH):
                batch = slice(start, start + SEARCH_BATCH)
                nearest_rows[batch], ratios[batch] = self.judge(samples[batch])
        return Copies(nearest_rows, ratios)

    def judge(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's nearest training row, and its distance ratio."""
        candidates = np.sort(self.index.candidates(samples), axis=1)  # (B, K)
        distances = self.distances(samples, candidates)  # (B, K)
        is_repeat = np.diff(candidates, axis=1, prepend=-1) == 0
        distances[is_repeat] = UNRELATED
        nearest_rows = candidates[np.arange(len(samples)), distances.argmin(axis=1)]
        nearest = distances.min(axis=1)

        # The rival is the second nearest, unless that is a mere version of the nearest, such as a burst's next frame.
        # It cannot be one if it is much farther away, and it does not matter for a sample that is far from both.
        rivals = np.sort(distances, axis=1)[:, 1]
        in_doubt = (rivals < nearest + self.version_distance) & (nearest < COPY_RATIO * UNRELATED)
        if in_doubt.any():
            from_nearest = self.distances(self.images[nearest_rows[in_doubt]], candidates[in_doubt])
            to_others = np.where(from_nearest < self.version_distance, UNRELATED, distances[in_doubt])
            rivals[in_doubt] = to_others.min(axis=1)
        return nearest_rows, nearest / rivals.clip(min=1e-6)

    def distances(self, pictures: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """(B, K): from stored pictures (B, H, W, C), each to its own K training rows."""
        parts = []
        for start in range(0, len(pictures), ALIGN_BATCH):
            batch = slice(start, start + ALIGN_BATCH)
            rows, places = np.unique(candidates[batch], return_inverse=True)
            chunks = read_chunks(self.images, rows, self.device)
            details = torch.cat([self.likeness.grid_detail(chunk) for chunk in chunks])
            pixels = to_device(pictures[batch], self.device)
            parts.append(self.likeness.distances(pixels, details[to_device(places, self.device)]))
        return torch.cat(parts).cpu().numpy()

    def usual_distance(self) -> float:
        """Between two training pictures taken at random."""
        rows = self.index.rows[:USUAL_PICTURES]
        others = np.tile(rows, (len(rows), 1))
        return float(np.median(self.distances(self.images[rows], others)))
