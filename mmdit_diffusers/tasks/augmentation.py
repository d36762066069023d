"""Augmentation that the model is told about (Karras et al. 2022, appendix F.2).

Each image comes with the numbers that changed it. Sampling leaves them at zero, which asks for an unchanged image.
A briefly trained model heeds them only roughly. So there is no mirroring: a little of that would be a wrong picture.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.draws import Draws
from ..data.fields import Batch
from ..recipe.schema import Augmentation

GEOMETRY_VALUES = 4  # zoom, rotation, and a shift each way


@dataclass(frozen=True)
class Augmenter:
    recipe: Augmentation
    colour_channels: int  # 0 in latents, where an offset is no colour
    alpha: bool = False  # whether opacity follows those

    @property
    def description_size(self) -> int:
        return GEOMETRY_VALUES + self.colour_channels

    def __call__(self, batch: Batch, draws: Draws) -> Batch:
        def sometimes(values: Tensor) -> Tensor:
            return values * (draws.uniform() < self.recipe.probability)[:, None]

        zoom = sometimes(draws.draw(torch.randn, [1]))
        rotation = sometimes(2 * draws.draw(torch.rand, [1]) - 1)
        shift = sometimes(draws.draw(torch.randn, [2]))
        description = torch.cat([zoom, rotation, shift], dim=1)
        changed: Batch = {name: self.warp(batch[name], description) for name in ("data", "control") if name in batch}
        if self.colour_channels:
            colour = sometimes(draws.draw(torch.randn, [self.colour_channels]))
            changed["data"] = self.tint(changed["data"], self.recipe.colour_std * colour[:, :, None, None])
            description = torch.cat([description, colour], dim=1)
        if self.recipe.text_noise:
            changed["encoder_hidden_states"] = self.blur_text(batch["encoder_hidden_states"], draws)
        return batch | changed | {"augmentation": description}

    def blur_text(self, tokens: Tensor, draws: Draws) -> Tensor:
        """Noise on (B, tokens, D) makes a caption stand for similar ones too, and so for more than one picture."""
        length, width = tokens.shape[1:]
        noise = draws.draw(torch.randn, [width]) * (self.recipe.text_noise * draws.uniform())[:, None]
        # Each token gets another rotation of one vector, so that the draws do not depend on the batch's padding.
        places = (
            torch.arange(length, device=tokens.device)[:, None] + torch.arange(width, device=tokens.device)
        ) % width
        values = tokens.float()
        return values + noise[:, places] * values.std(2, keepdim=True)

    def tint(self, images: Tensor, offsets: Tensor) -> Tensor:
        """Pure black and white stay as they are, or else samples would get specks on a blank background."""
        if self.alpha:  # what is clear stays so
            opacity = images[:, -1:] / 2 + 0.5
            offsets = F.pad(offsets, (0, 0, 0, 0, 0, 1)) * opacity
        return (images + offsets * (1 - images.square())).clamp(-1, 1)

    def warp(self, images: Tensor, description: Tensor) -> Tensor:
        """(B, C, H, W), with what comes in from beyond a border reflected."""
        recipe = self.recipe
        zoom, rotation, across, down = description.unbind(1)
        height, width = images.shape[2:]
        scale = 2 ** (-recipe.zoom_std * zoom)
        angle = math.radians(recipe.most_degrees) * rotation
        cos = scale * angle.cos()
        sin = scale * angle.sin()
        # From a place in the result to one in the image, each running from -1 to 1 whatever the side's length.
        source_x = torch.stack([cos, -sin * height / width, 2 * recipe.shift_std * across], dim=1)
        source_y = torch.stack([sin * width / height, cos, 2 * recipe.shift_std * down], dim=1)
        transform = torch.stack([source_x, source_y], dim=1)  # (B, 2, 3)
        grid = F.affine_grid(transform, list(images.shape), align_corners=False)
        mode = "bilinear" if images.is_mps else "bicubic"  # which is sharper, and which a Mac lacks
        return F.grid_sample(images, grid, mode, padding_mode="reflection", align_corners=False)
