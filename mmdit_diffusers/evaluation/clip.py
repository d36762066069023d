"""How well images fit their captions."""

import numpy as np
import torch

from ..errors import UserError, require
from ..pictures import to_picture
from ..pretrained import load_whole
from .precision import full_float32

BATCH_SIZE = 50


class ClipScorer:
    """Hessel et al. 2021, as torchmetrics reports it: 100 times the cosine of image and caption."""

    def __init__(self, source: str, device: torch.device) -> None:
        transformers = require("transformers", "eval")
        try:
            self.model = load_whole(transformers.CLIPModel, source, dtype="float32").to(device)
            self.processor = transformers.CLIPProcessor.from_pretrained(source)
        except OSError as error:
            raise UserError(f"Could not load --clip_model {source}: {error}") from error

    @torch.no_grad()
    def score(self, pixels: np.ndarray, captions: list[str]) -> float:
        """Of uint8 (N, H, W, C), with one caption each."""
        # torchmetrics' CLIPScore takes the features for tensors, which in transformers 5 they no longer are.
        similarity = require("torchmetrics.regression", "eval").CosineSimilarity(reduction="mean")
        for start in range(0, len(pixels), BATCH_SIZE):
            batch = slice(start, start + BATCH_SIZE)
            inputs = self.processor(
                text=captions[batch],
                images=[to_picture(image).convert("RGB") for image in pixels[batch]],
                padding=True,
                truncation=True,
                max_length=self.model.config.text_config.max_position_embeddings,
                return_tensors="pt",
            )
            with full_float32(self.model.device):
                output = self.model(**inputs.to(self.model.device))
            similarity.update(output.image_embeds.cpu(), output.text_embeds.cpu())
        return max(0.0, 100 * similarity.compute().item())
