"""Feature extractors. Each has its own name, and only the standard Inception's distance is called FID."""

import contextlib
import hashlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from ..data.cache import Dataset
from ..data.encoded import to_unit
from ..errors import UserError, require
from ..pretrained import hub_id, load_whole
from ..storage import atomically, digest_values

STANDARD = "inception"
DINOV2 = "facebook/dinov2-small"
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BATCH = 50


@dataclass
class Extractor:
    name: str
    device: torch.device
    embed: Callable[[Tensor], Tensor]  # of (B, C, H, W) in [0, 1]
    network: nn.Module | None = None

    @torch.no_grad()
    def features(self, pixels: np.ndarray) -> Tensor:
        """Of uint8 (N, H, W, C), always in float32 so that figures do not depend on the hardware."""
        starts = tqdm(range(0, len(pixels), BATCH), f"Features ({self.name})", leave=False, delay=2)
        with torch.autocast(self.device.type, enabled=False):
            return torch.cat([self.embed(to_unit(pixels[at : at + BATCH]).to(self.device)).cpu() for at in starts])

    def cached_features(self, data: Dataset, rows: np.ndarray) -> Tensor:
        digest = hashlib.sha256(rows.tobytes())
        for weight in self.network.parameters() if self.network else []:
            digest.update(weight.detach().cpu().numpy().tobytes())
        path = data.folder / f"features-{digest_values(self.name, digest.hexdigest())}.npy"
        with contextlib.suppress(OSError, ValueError, EOFError):
            return torch.from_numpy(np.load(path))
        features = self.features(data.images[rows])
        with atomically(path) as partial, partial.open("wb") as file:
            np.save(file, features.numpy())
        return features


def prepared(images: Tensor, size: int, mean: Any, std: Any) -> Tensor:
    images = F.interpolate(images.expand(-1, 3, -1, -1), (size, size), mode="bicubic", antialias=True).clamp(0, 1)
    return (images - images.new_tensor(mean).view(3, 1, 1)) / images.new_tensor(std).view(3, 1, 1)


def standard_inception(device: torch.device, weights: Path | None) -> Extractor:
    kind = require("torch_fidelity.feature_extractor_inceptionv3", "eval").FeatureExtractorInceptionV3
    with tempfile.TemporaryDirectory() as scratch:
        checked = str(Path(scratch, "weights.pth"))
        try:
            if weights:  # torch-fidelity would unpickle the file without restriction
                torch.save(torch.load(weights, map_location="cpu", weights_only=True), checked)
            network = kind("inception-v3-compat", ["2048"], checked if weights else None).to(device)
        except Exception as error:
            remedy = "Give a copy of them with --inception_weights, or use other --features."
            raise UserError(f"Could not load the standard Inception weights ({error}). {remedy}") from error
    return Extractor(STANDARD, device, lambda x: network((x * 255).round().byte().expand(-1, 3, -1, -1))[0], network)


def load_extractor(name: str, device: torch.device, size: int | None = None, weights: Path | None = None) -> Extractor:
    require("torch_fidelity", "eval")
    if name == STANDARD:
        if size:
            raise UserError("Standard FID has a fixed size; leave out --feature_size.")
        return standard_inception(device, weights)
    if name == "pixels":
        side = size or 16
        return Extractor(
            f"pixels-{side}",
            device,
            lambda x: F.interpolate(x, (side, side), mode="bilinear", antialias=True).flatten(1),
        )
    try:
        if name.startswith("timm/"):
            network = require("timm", "eval").create_model(f"hf-hub:{name}", pretrained=True, num_classes=0)
            config = network.pretrained_cfg
            side, statistics = size or config["input_size"][-1], (config["mean"], config["std"])
        else:
            name = DINOV2 if name == "dinov2" else name
            network = load_whole(require("transformers", "eval").AutoModel, name, trust_remote_code=False)
            side, statistics = size or 224, IMAGENET
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"--features {name} is not inception, dinov2, pixels or a model that can be loaded: {error}"
        ) from error
    network = network.eval().to(device)

    def embed(images: Tensor) -> Tensor:
        output = network(prepared(images, side, *statistics))
        return (output if isinstance(output, Tensor) else output.pooler_output).flatten(1)

    return Extractor(f"{hub_id(name) or Path(name).name}-{side}", device, embed, network)
