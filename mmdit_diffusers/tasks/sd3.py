"""Making SD3's transformer trainable where it lies. It is too large for a second copy."""

from collections.abc import Sequence

import torch

from ..errors import UserError
from ..hardware import DTYPES
from ..modeling_mmdit import MMDiTTransformer2DModel
from ..pipeline import MMDiTPipeline
from ..pipeline_mmdit import vae_factor
from ..recipe.schema import Lora
from . import lora


def make_trainable(
    base: MMDiTPipeline, adapter: Lora | None, size: Sequence[int], precision: str
) -> MMDiTTransformer2DModel:
    model = base.transformer
    largest = min(model.largest_size)
    if max(size) > largest:
        raise UserError(f"The base's positions reach {largest * vae_factor(base.vae)} pixels; lower --resolution.")
    model.register_to_config(sample_size=list(size))
    if adapter:
        prepare_adapter(model, adapter, DTYPES[precision])
    else:
        model.float().requires_grad_(True)
        model.positions.requires_grad_(False)  # a fixed table in SD3, with up to a tenth of all its weights
    return model


def prepare_adapter(model: MMDiTTransformer2DModel, adapter: Lora, dtype: torch.dtype) -> None:
    """A base that is itself an adapter is trained on, so that the result still needs nothing but SD3."""
    if not lora.is_attached(model):
        lora.attach(model, adapter, known_classes=0)
    rank = model.peft_config["default"].r
    if (rank, model.peft_config["default"].lora_alpha) != (adapter.rank, adapter.alpha):
        raise UserError(f"The base is an adapter of rank {rank}; train it on with --rank {rank}, and no --lora_alpha.")
    for name, weight in model.named_parameters():
        weight.requires_grad_("lora_" in name)
        weight.data = weight.data.to(torch.float32 if weight.requires_grad else dtype)
    for layer in model.modules():
        if hasattr(layer, "lora_A"):  # peft would copy each input to float32, and autocast would copy it back
            layer.cast_input_dtype_enabled = False
