"""Any number of samples in bounded memory: their pixels go to a file, and only their features are kept."""

import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor
from tqdm import tqdm

from ..pictures import to_rgb
from ..storage import atomically
from .features import Extractor

IMAGES_AT_ONCE = 256


@dataclass
class Samples:
    pixels: np.ndarray  # (N, H, W, C), as the data is stored
    features: Tensor | None  # (N, D)


class Pace(NamedTuple):
    """Seconds for one image in one process."""

    drawing: float
    features: float


@dataclass
class Collector:
    """With several `processes`, each draws one batch of every round, and the first keeps them all."""

    draw: Callable[[slice], np.ndarray]  # the samples in those places
    count: int
    batch_size: int
    extractor: Extractor | None
    processes: PartialState | None = None

    def own_batch(self, start: int) -> tuple[Samples, Pace] | None:
        if self.processes:
            start += self.processes.process_index * self.batch_size
        if start >= self.count:
            return None
        began = time.perf_counter()
        pixels = self.draw(slice(start, min(start + self.batch_size, self.count)))
        drawn = time.perf_counter()
        features = self.extractor.features(pixels) if self.extractor else None
        pace = Pace((drawn - began) / len(pixels), (time.perf_counter() - drawn) / len(pixels))
        return Samples(pixels, features), pace

    def collect(self, file: IO[bytes], tell_pace: Callable[[Pace], None]) -> Samples | None:
        """In the first process, the samples, whose pixels are a map of the empty `file`. The others get None."""
        is_main = self.processes is None or self.processes.is_main_process
        round_size = self.batch_size * (self.processes.num_processes if self.processes else 1)
        starts = range(0, self.count, round_size)
        paced_start = starts[min(1, len(starts) - 1)]  # the first round also pays for warming up
        features = []
        with tqdm(desc="Samples", total=self.count, leave=False, delay=2, disable=not is_main) as progress:
            for start in starts:
                own = [self.own_batch(start)]
                batches = list(filter(None, gather_object(own) if self.processes else own))
                if not is_main:
                    continue
                for batch, _ in batches:
                    file.write(batch.pixels.tobytes())
                    features += [] if batch.features is None else [batch.features]
                    progress.update(len(batch.pixels))
                if start == paced_start:
                    tell_pace(batches[0][1])
        if not is_main:
            return None
        file.flush()
        pixels = np.memmap(file, batch.pixels.dtype, "r", shape=(self.count, *batch.pixels.shape[1:]))
        return Samples(pixels, torch.cat(features) if features else None)


def write_sample_batch(path: Path, pixels: np.ndarray, alpha: bool, labels: np.ndarray | None) -> None:
    """As ADM's evaluator reads it: `arr_0` is (N, H, W, 3) of 8 bits, and `arr_1` has any class ids."""
    header = {"descr": "|u1", "fortran_order": False, "shape": (*pixels.shape[:3], 3)}
    with atomically(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        with archive.open("arr_0.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, header)
            for start in range(0, len(pixels), IMAGES_AT_ONCE):
                member.write(to_rgb(pixels[start : start + IMAGES_AT_ONCE], alpha).tobytes())
        if labels is not None:
            with archive.open("arr_1.npy", "w") as member:
                np.save(member, labels)
