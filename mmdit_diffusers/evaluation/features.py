"""Feature extractors. Each has its own name, and only the standard Inception's distance is called FID."""

import contextlib
import hashlib
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms.functional import normalize
from tqdm import tqdm

from ..data.cache import Dataset
from ..data.encoded import to_unit
from ..errors import UserError, require
from ..pipeline_mmdit import PixelFormat
from ..pretrained import hub_id, load_whole
from ..storage import atomically, digest_values
from .precision import full_float32
from .statistics import STANDARD, Statistics

DINOV2 = "facebook/dinov2-small"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
IMAGENET_SIDE = 224
INCEPTION_SIDE = 299
DINOV2_PATCH = 14
SMALLEST_DINOV2_SIDE = 56
PIXELS_SIDE = 16
MOST_PIXEL_FEATURES = 1024  # by default; a Frechet distance costs the cube of their number
MOST_BANDS = 12
BATCH_SIZE = 50
CPU_BATCH_PIXELS = 8 * IMAGENET_SIDE**2  # whose activations stay in the cache


@dataclass
class Extractor:
    name: str
    device: torch.device
    embed: Callable[[Tensor], Tensor]  # from (B, C, H, W) in [0, 1] to (B, D)
    network: nn.Module | None = None  # one that was trained on RGB, which is then all that `embed` gets
    batch_size: int = BATCH_SIZE
    alpha: bool = False  # whether the images' last channel is opacity

    def views(self, images: Tensor) -> list[Tensor]:
        """What `embed` is shown of images (B, C, H, W). Their features are joined."""
        if self.alpha:  # on a mid grey, against which both white and black sprites show
            images = PixelFormat(alpha=True).to_signed(images) / 2 + 0.5
        if self.network is None:
            return [images]
        if self.alpha:
            return [images[:, :-1]]
        return bands_as_rgb(images)

    @torch.no_grad()
    def batches(self, pixels: np.ndarray, rows: np.ndarray) -> Iterator[Tensor]:
        """The float32 features (B, D) of those rows of stored pixels (N, H, W, C), on the CPU."""
        for start in range(0, len(rows), self.batch_size):
            with full_float32(self.device):
                images = to_unit(pixels[rows[start : start + self.batch_size]]).to(self.device)
                features = torch.cat([self.embed(view) for view in self.views(images)], dim=1)
            yield features.cpu()

    def features(self, pixels: np.ndarray) -> Tensor:
        """From stored pixels (N, H, W, C) to (N, D)."""
        return torch.cat(list(self.batches(pixels, np.arange(len(pixels)))))

    def real_batches(self, data: Dataset, rows: np.ndarray) -> Iterator[Tensor]:
        with tqdm(desc="Real images", total=len(rows), leave=False, delay=2) as progress:
            for features in self.batches(data.images, rows):
                progress.update(len(features))
                yield features

    def cache_key(self, rows: np.ndarray) -> str:
        digest = hashlib.sha256(rows.tobytes())
        if self.network is not None:
            for weight in self.network.parameters():
                digest.update(weight.detach().cpu().numpy().tobytes())
        return digest_values(self.name, digest.hexdigest())

    def features_path(self, data: Dataset, rows: np.ndarray) -> Path:
        return data.folder / f"features-{self.cache_key(rows)}.npy"

    def statistics_path(self, data: Dataset, rows: np.ndarray) -> Path:
        return data.folder / f"statistics-{self.cache_key(rows)}.npz"

    def cached_features(self, data: Dataset, rows: np.ndarray) -> Tensor:
        """Of those rows of the data, kept beside its pixels."""
        path = self.features_path(data, rows)
        with contextlib.suppress(OSError, ValueError, EOFError):  # absent or damaged
            return torch.from_numpy(np.load(path))
        features = torch.cat(list(self.real_batches(data, rows)))
        with atomically(path) as partial, partial.open("wb") as file:
            np.save(file, features.numpy())
        return features

    def cached_statistics(self, data: Dataset, rows: np.ndarray) -> Statistics:
        """The same for their statistics alone, whose memory does not grow with the rows."""
        path = self.statistics_path(data, rows)
        with contextlib.suppress(OSError, UserError):
            return Statistics.read(path, self.name)
        statistics = Statistics.of_batches(self.real_batches(data, rows))
        statistics.write(path, self.name)
        return statistics


def bands_as_rgb(images: Tensor) -> list[Tensor]:
    """Three bands at a time, the last repeated to fill up. Of very many, neighbours are averaged first."""
    if images.shape[1] > MOST_BANDS:
        images = torch.stack([group.mean(dim=1) for group in images.tensor_split(MOST_BANDS, dim=1)], dim=1)
    missing = -images.shape[1] % 3
    filled = torch.cat([images, *[images[:, -1:]] * missing], dim=1)
    return list(filled.split(3, dim=1))


def network_input(images: Tensor, side: int, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    resized = F.interpolate(images, (side, side), mode="bicubic", antialias=True)
    return normalize(resized.clamp(0, 1), list(mean), list(std))


def network_batch_size(device: torch.device, side: int) -> int:
    return min(BATCH_SIZE, max(1, CPU_BATCH_PIXELS // side**2)) if device.type == "cpu" else BATCH_SIZE


def fitting_dinov2_side(picture_side: int) -> int:
    """Twice a small picture's own. The usual 224 would take many times as long, to look at the same pixels."""
    side = DINOV2_PATCH * math.ceil(2 * picture_side / DINOV2_PATCH)
    return min(max(side, SMALLEST_DINOV2_SIDE), IMAGENET_SIDE)


def public_name(source: str) -> str:
    return hub_id(source) or Path(source).name


def pixel_extractor(device: torch.device, side: int) -> Extractor:
    def embed(images: Tensor) -> Tensor:
        return F.interpolate(images, (side, side), mode="bilinear", antialias=True).flatten(1)

    return Extractor(f"pixels-{side}", device, embed)


def inception_extractor(device: torch.device, weights: Path | None) -> Extractor:
    inception = require("torch_fidelity.feature_extractor_inceptionv3", "eval")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            checked_weights = None
            if weights:  # torch-fidelity would unpickle the file without restriction
                checked_weights = str(Path(scratch, "weights.pth"))
                torch.save(torch.load(weights, map_location="cpu", weights_only=True), checked_weights)
            network = inception.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], checked_weights)
        except Exception as error:  # downloading and unpickling raise many kinds
            remedy = "Give a copy of them with --inception_weights, or use other --features."
            raise UserError(f"Could not load the standard Inception weights ({error}). {remedy}") from error
    network.to(device)

    def embed(images: Tensor) -> Tensor:
        (features,) = network((images * 255).round().byte())
        return features

    return Extractor(STANDARD, device, embed, network, network_batch_size(device, INCEPTION_SIDE))


def timm_extractor(source: str, device: torch.device, size: int | None) -> Extractor:
    network = require("timm", "eval").create_model(f"hf-hub:{source}", pretrained=True, num_classes=0)
    network.eval().to(device)
    config = network.pretrained_cfg
    side = size or config["input_size"][-1]

    def embed(images: Tensor) -> Tensor:
        return network(network_input(images, side, config["mean"], config["std"])).flatten(1)

    return Extractor(f"{public_name(source)}-{side}", device, embed, network, network_batch_size(device, side))


def transformers_extractor(source: str, device: torch.device, side: int) -> Extractor:
    transformers = require("transformers", "eval")
    network = load_whole(transformers.AutoModel, source, dtype="float32", trust_remote_code=False).to(device)

    def embed(images: Tensor) -> Tensor:
        return network(network_input(images, side, IMAGENET_MEAN, IMAGENET_STD)).pooler_output.flatten(1)

    return Extractor(f"{public_name(source)}-{side}", device, embed, network, network_batch_size(device, side))


def named_extractor(
    name: str, device: torch.device, size: int | None, weights: Path | None, channels: int
) -> Extractor:
    if name == STANDARD:
        if size:
            raise UserError("Standard FID has a fixed size; leave out --feature_size.")
        return inception_extractor(device, weights)
    if name == "pixels":
        return pixel_extractor(device, size or min(PIXELS_SIDE, math.isqrt(MOST_PIXEL_FEATURES // channels)))
    if name == "dinov2":
        name = DINOV2
    try:
        if name.startswith("timm/"):
            return timm_extractor(name, device, size)
        return transformers_extractor(name, device, size or IMAGENET_SIDE)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"--features {name} is not inception, dinov2, pixels or a model that can be loaded: {error}"
        ) from error


def load_extractor(
    name: str,
    device: torch.device,
    size: int | None = None,
    weights: Path | None = None,
    *,
    channels: int = 3,
    alpha: bool = False,
) -> Extractor:
    """`name`, `size` and `weights` are those of --features, --feature_size and --inception_weights."""
    require("torch_fidelity", "eval")
    if name == STANDARD and channels not in (1, 3) and not alpha:
        raise UserError(f"FID is defined for grey and colour pictures, not {channels} bands; use other --features.")
    return replace(named_extractor(name, device, size, weights, channels), alpha=alpha)
