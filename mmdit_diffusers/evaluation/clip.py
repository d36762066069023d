"""How well images fit their captions."""

import numpy as np
import torch

from ..errors import UserError, require
from ..pictures import to_picture
from ..pretrained import load_whole, located, model_type
from .precision import full_float32

BATCH_SIZE = 50
MODELS = {"clip": "CLIPModel", "siglip": "SiglipModel"}  # by a config's `model_type`


class ClipScorer:
    """Hessel et al. 2021, as torchmetrics reports it: 100 times the cosine of image and caption."""

    def __init__(self, source: str, device: torch.device) -> None:
        transformers = require("transformers", "eval")
        family = model_type(source, "--clip_model", "eval")
        if family not in MODELS:
            raise UserError(f"--clip_model {source} is a {family} model; use a CLIP or SigLIP one.")
        self.is_siglip = family == "siglip"
        try:
            self.model = load_whole(getattr(transformers, MODELS[family]), source, dtype="float32").to(device)
            self.processor = transformers.AutoProcessor.from_pretrained(located(source), trust_remote_code=False)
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
                padding="max_length" if self.is_siglip else True,  # SigLIP was trained to attend to its padding
                return_attention_mask=not self.is_siglip,
                truncation=True,
                max_length=self.model.config.text_config.max_position_embeddings,
                return_tensors="pt",
            )
            with full_float32(self.model.device):
                output = self.model(**inputs.to(self.model.device))
            similarity.update(output.image_embeds.cpu(), output.text_embeds.cpu())
        return max(0.0, 100 * similarity.compute().item())
