"""Feature extractors. Each has its own name, and only the standard Inception's distance is called FID."""

import contextlib
import hashlib
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
from ..pretrained import hub_id, load_whole
from ..storage import atomically, digest_values
from .precision import full_float32

STANDARD = "inception"
DINOV2 = "facebook/dinov2-small"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
IMAGENET_SIDE = 224
PIXELS_SIDE = 16
BATCH_SIZE = 50


@dataclass
class Extractor:
    name: str
    device: torch.device
    embed: Callable[[Tensor], Tensor]  # from (B, C, H, W) in [0, 1] to (B, D)
    network: nn.Module | None = None

    @torch.no_grad()
    def features(self, pixels: np.ndarray) -> Tensor:
        """From uint8 (N, H, W, C) to float32 (N, D), on the CPU."""
        batches = []
        with full_float32(self.device):
            for start in tqdm(range(0, len(pixels), BATCH_SIZE), f"Features ({self.name})", leave=False, delay=2):
                images = to_unit(pixels[start : start + BATCH_SIZE]).to(self.device)
                batches.append(self.embed(images).cpu())
        return torch.cat(batches)

    def cached_features(self, data: Dataset, rows: np.ndarray) -> Tensor:
        """Of those rows of the data, kept beside its pixels."""
        digest = hashlib.sha256(rows.tobytes())
        if self.network is not None:
            for weight in self.network.parameters():
                digest.update(weight.detach().cpu().numpy().tobytes())
        path = data.folder / f"features-{digest_values(self.name, digest.hexdigest())}.npy"
        with contextlib.suppress(OSError, ValueError, EOFError):  # absent or damaged
            return torch.from_numpy(np.load(path))
        features = self.features(data.images[rows])
        with atomically(path) as partial, partial.open("wb") as file:
            np.save(file, features.numpy())
        return features


def as_rgb(images: Tensor) -> Tensor:
    return images.expand(-1, 3, -1, -1)


def network_input(images: Tensor, side: int, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    resized = F.interpolate(as_rgb(images), (side, side), mode="bicubic", antialias=True)
    return normalize(resized.clamp(0, 1), list(mean), list(std))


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
        (features,) = network(as_rgb((images * 255).round().byte()))
        return features

    return Extractor(STANDARD, device, embed, network)


def timm_extractor(source: str, device: torch.device, size: int | None) -> Extractor:
    network = require("timm", "eval").create_model(f"hf-hub:{source}", pretrained=True, num_classes=0)
    network.eval().to(device)
    config = network.pretrained_cfg
    side = size or config["input_size"][-1]

    def embed(images: Tensor) -> Tensor:
        return network(network_input(images, side, config["mean"], config["std"])).flatten(1)

    return Extractor(f"{public_name(source)}-{side}", device, embed, network)


def transformers_extractor(source: str, device: torch.device, side: int) -> Extractor:
    transformers = require("transformers", "eval")
    network = load_whole(transformers.AutoModel, source, dtype="float32", trust_remote_code=False).to(device)

    def embed(images: Tensor) -> Tensor:
        return network(network_input(images, side, IMAGENET_MEAN, IMAGENET_STD)).pooler_output.flatten(1)

    return Extractor(f"{public_name(source)}-{side}", device, embed, network)


def load_extractor(name: str, device: torch.device, size: int | None = None, weights: Path | None = None) -> Extractor:
    """`name`, `size` and `weights` are those of --features, --feature_size and --inception_weights."""
    require("torch_fidelity", "eval")
    if name == STANDARD:
        if size:
            raise UserError("Standard FID has a fixed size; leave out --feature_size.")
        return inception_extractor(device, weights)
    if name == "pixels":
        return pixel_extractor(device, size or PIXELS_SIDE)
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
