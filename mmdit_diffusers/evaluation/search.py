"""A quick, rough search for the training pictures that a sample may be a copy of."""

import hashlib
import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.encoded import as_tensor
from .likeness import GRID, Likeness

CHUNK_VALUES = 2**20  # pixel values that are converted to floats at once
SEARCH_ROWS = 2**13
KEY_LENGTH = 40
FIT_PICTURES = 2048
HIGHEST_FREQUENCY = 4  # in cycles for each side
LAYOUT_MATCHES = 16
SPECTRUM_MATCHES = 8
THINNING = 4


def distinct_rows(images: np.ndarray) -> np.ndarray:
    """The first row of each distinct picture, in order."""
    digests = (hashlib.sha256(image.tobytes()).digest()[:8] for image in np.asarray(images))
    _, first_rows = np.unique(np.fromiter(digests, "S8", len(images)), return_index=True)
    return np.sort(first_rows)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return as_tensor(np.ascontiguousarray(array)).to(device)


def read_chunks(images: np.ndarray, rows: np.ndarray, device: torch.device) -> Iterator[Tensor]:
    """Those rows, a few stored pictures at a time."""
    length = max(1, CHUNK_VALUES // math.prod(images.shape[1:]))
    for start in range(0, len(rows), length):
        yield to_device(images[rows[start : start + length]], device)


def layout(small: Tensor) -> Tensor:
    """Where the light and colour lie: from thumbnails (B, C, GRID, GRID) to (B, values)."""
    rows = small[:, :, 0::2] + small[:, :, 1::2]
    return (rows[..., 0::2] + rows[..., 1::2]).flatten(1)


def fourier_basis(device: torch.device) -> Tensor:
    """(GRID * GRID, 2 * frequencies): the cosines, then the sines, of the lowest frequencies, faded at the edges."""
    places = (torch.arange(GRID, device=device) + 0.5) / GRID
    fade = torch.sin(math.pi * places)
    down = torch.arange(HIGHEST_FREQUENCY + 1, device=device)
    across = torch.arange(-HIGHEST_FREQUENCY, HIGHEST_FREQUENCY + 1, device=device)
    frequencies = torch.cartesian_prod(down, across).float()  # (frequencies, 2)
    angles = 2 * math.pi * torch.cartesian_prod(places, places) @ frequencies.T
    waves = torch.cat([angles.cos(), angles.sin()], dim=1) * torch.outer(fade, fade).view(-1, 1)
    return waves - waves.mean(dim=0)


def spectrum(small: Tensor, basis: Tensor) -> Tensor:
    """The strength of each frequency, which a shift hardly changes: from thumbnails to (B, values)."""
    cosines, sines = (small.flatten(2) @ basis).square_().chunk(2, dim=2)
    return (cosines + sines).sqrt_().sqrt_().flatten(1)


class Projection:
    """Shortens descriptions to unit keys, along the directions in which the training pictures differ most."""

    def __init__(self, descriptions: Tensor) -> None:
        self.mean = descriptions.mean(dim=0)
        centred = (descriptions - self.mean).cpu().double()
        variances, directions = torch.linalg.eigh(centred.T @ centred)  # ascending
        variances = variances[-KEY_LENGTH:]
        # Half whitened: the weaker directions tell pictures apart, but they are also the first that noise disturbs.
        scales = (variances + 1e-3 * variances[-1] + 1e-6) ** -0.25
        self.matrix = (directions[:, -KEY_LENGTH:] * scales).to(descriptions)

    def __call__(self, descriptions: Tensor) -> Tensor:
        return F.normalize((descriptions - self.mean) @ self.matrix, dim=1)


def best_matches(queries: Tensor, keys: Tensor, count: int) -> Tensor:
    """(B, count) places in `keys` (N, length), for queries (views, B, length). Any view may match."""
    scores = queries.new_empty(queries.shape[1], 0)
    places = scores.long()
    for start in range(0, len(keys), SEARCH_ROWS):
        chunk = keys[start : start + SEARCH_ROWS].float()
        in_chunk = (queries @ chunk.T).amax(dim=0).topk(min(count, len(chunk)), dim=1)
        # Merged at once: a list of small results would pin each chunk's freed scores in the allocator's heap.
        scores, order = torch.cat([scores, in_chunk.values], dim=1).topk(min(count, start + len(chunk)), dim=1)
        places = torch.cat([places, in_chunk.indices + start], dim=1).gather(1, order)
    return places


class PictureIndex:
    """Two short keys for each distinct picture: one for its layout, and one that survives a shift."""

    def __init__(self, images: np.ndarray, likeness: Likeness, device: torch.device) -> None:
        self.likeness = likeness
        rows = distinct_rows(images)
        order = np.random.default_rng(0).permutation(len(rows))
        self.rows = rows[order]  # shuffled, so that the first few of them stand for the whole set
        self.basis = fourier_basis(device)

        chunks = read_chunks(images, self.rows[:FIT_PICTURES], device)
        some = torch.cat([likeness.thumbnails(chunk) for chunk in chunks])
        self.project_layout = Projection(layout(some))
        self.project_spectrum = Projection(spectrum(some, self.basis))

        self.keys = torch.empty(2, len(rows), KEY_LENGTH, dtype=torch.float16, device=device)
        places = to_device(order.argsort(), device)
        start = 0
        for chunk in read_chunks(images, rows, device):  # in the file's order, which suits a memory map
            keys = self.keys_of(likeness.thumbnails(chunk))
            self.keys[:, places[start : start + len(chunk)]] = keys.half()
            start += len(chunk)

    def keys_of(self, small: Tensor) -> Tensor:
        """From thumbnails to (2, B, KEY_LENGTH)."""
        return torch.stack([self.project_layout(layout(small)), self.project_spectrum(spectrum(small, self.basis))])

    def candidates(self, pictures: np.ndarray) -> np.ndarray:
        """(B, K) training rows for stored pictures (B, H, W, C). A row may come more than once.

        Besides the best matches come those among ever fewer pictures, which reach past any crowd of near duplicates.
        """
        small = self.likeness.thumbnails(to_device(pictures, self.keys.device))
        layout_queries, spectrum_queries = torch.stack([self.keys_of(small), self.keys_of(small.flip(3))], dim=1)
        layout_keys, spectrum_keys = self.keys
        places = [
            best_matches(layout_queries, layout_keys, LAYOUT_MATCHES),
            best_matches(spectrum_queries, spectrum_keys, SPECTRUM_MATCHES),
        ]
        count = len(self.rows) // LAYOUT_MATCHES
        while count:
            places.append(best_matches(layout_queries, layout_keys[:count], 1))
            count //= THINNING
        return self.rows[torch.cat(places, dim=1).cpu().numpy()]
