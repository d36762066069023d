"""The multimodal diffusion transformer (Esser et al. 2024).

This file is copied into every saved pipeline, so it imports nothing from its package.
"""

import math
import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from diffusers.configuration_utils import ConfigMixin, register_to_config
from diffusers.loaders import PeftAdapterMixin
from diffusers.models.attention import AttentionMixin, AttentionModuleMixin
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.modeling_utils import ModelMixin
from torch import Tensor, nn

FORMAT_VERSION = 2
MOST_PATCHES_A_SIDE = 256
MOST_EXPLICIT_SCORES = 2**26
LOG_STD_RANGE = (-4.0, 2.0)  # relative to `data_std`; for pixels, the least is about one grey level


class ModelError(ValueError):
    """A config, a file or an argument that the model cannot take."""


Terms = Sequence[Tensor]  # shift, scale and gate of each sublayer in turn, each (B, 1, D)


def sinusoids(values: Tensor, width: int, period: float = 10_000) -> Tensor:
    half = width // 2
    frequencies = torch.exp(-math.log(period) * torch.arange(half, dtype=torch.float32, device=values.device) / half)
    angles = values[..., None].float() * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def normalize(tokens: Tensor, eps: float) -> Tensor:
    """CUDA's autocast would return float32, and drag all that follows along. The kernel sums in float32 anyway."""
    with torch.autocast("cuda", enabled=False):
        return F.layer_norm(tokens, tokens.shape[-1:], eps=eps)


def modulate(tokens: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    return torch.addcmul(shift, normalize(tokens, eps), 1 + scale)


def join(*streams: Tensor) -> Tensor:
    """Concatenate (B, tokens, heads, head width), laid out head by head so that attention need not copy again."""
    return torch.cat([stream.transpose(1, 2) for stream in streams], 2).transpose(1, 2)


def perceptron(inputs: int, hidden: int, outputs: int, activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), activation, nn.Linear(hidden, outputs))


def zeroed(layer: nn.Linear | nn.Conv2d) -> nn.Module:
    """adaLN-Zero: with its modulation at zero a block starts as the identity, and the model's output at zero."""
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer


class HeadNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cuda", enabled=False):  # as in `normalize`
            return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


class GELU(nn.GELU):
    def forward(self, x: Tensor) -> Tensor:
        # A CPU computes the exact form three times faster than tanh's, and the two differ by less than bf16's rounding.
        return F.gelu(x, approximate="none" if x.is_cpu and x.dtype == torch.bfloat16 else self.approximate)


class Neighbours(nn.Conv2d):
    """Mixes each channel with its values in the patches around, which attention takes long to learn to find."""

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__(width, width, kernel, padding=kernel // 2, groups=width, bias=False)
        nn.init.normal_(self.weight, std=0.45 / kernel)
        self.weight.data[..., kernel // 2, kernel // 2] += 1

    def forward(self, grid: Tensor) -> Tensor:
        """(B, rows, columns, D), which a convolution reads as channels last, without a copy."""
        return super().forward(grid.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class MMDiTAttnProcessor:
    _attention_backend = None
    _parallel_config = None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """All are (B, tokens, heads, head width), the result too. `mask` is (B, 1, 1, keys), true where they count."""
        few = query.shape[:3].numel() * key.shape[1] <= MOST_EXPLICIT_SCORES
        if query.is_cpu and value.dtype == torch.bfloat16 and few and self._attention_backend is None:
            # In bf16 on a CPU, two plain products train several times faster than torch's fused kernel.
            query, key, value = (part.transpose(1, 2).contiguous() for part in (query, key, value))
            scores = (query * query.shape[-1] ** -0.5) @ key.mT
            scores = scores if mask is None else scores.masked_fill(~mask, -math.inf)
            return (scores.softmax(-1) @ value).transpose(1, 2)
        options = {"backend": self._attention_backend, "parallel_config": self._parallel_config}
        return dispatch_attention_fn(query, key, value, mask, **options)


class Projections(nn.Module):
    """Into and out of attention. A stream that is only read has keys and values, but no queries or output."""

    def __init__(self, config: Any, writes: bool = True) -> None:
        super().__init__()
        width, self.heads = config.num_attention_heads * config.attention_head_dim, config.num_attention_heads
        self.parts = 3 if writes else 2
        self.qkv = nn.Linear(width, self.parts * width)
        self.query_norm = HeadNorm(config.attention_head_dim, eps=1e-6) if config.qk_norm and writes else None
        self.key_norm = HeadNorm(config.attention_head_dim, eps=1e-6) if config.qk_norm else None
        self.out = nn.Linear(width, width) if writes else None

    def forward(self, tokens: Tensor) -> list[Tensor]:
        *query, key, value = self.qkv(tokens).unflatten(-1, (self.parts, self.heads, -1)).unbind(2)
        query = [self.query_norm(query[0])] if self.query_norm else query
        return [*query, self.key_norm(key) if self.key_norm else key, value]


class Stream(nn.Module):
    """One modality's modulation, attention projections and MLP."""

    def __init__(self, config: Any, terms: int, own_attention: bool, kernel: int = 1) -> None:
        super().__init__()
        width, writes = config.num_attention_heads * config.attention_head_dim, terms > 2
        self.terms, self.eps = terms, config.norm_eps
        self.modulation = zeroed(nn.Linear(width, terms * width))
        self.attention = Projections(config, writes) if own_attention else None
        self.neighbours = Neighbours(width, kernel) if kernel > 1 else None
        hidden, activation = int(config.mlp_ratio * width), GELU(config.gelu_approximation)
        self.mlp = perceptron(width, hidden, width, activation) if writes else None

    def begin(self, tokens: Tensor, cond: Tensor) -> tuple[Tensor, Terms]:
        terms = self.modulation(cond).chunk(self.terms, -1)
        return modulate(tokens, terms[0], terms[1], self.eps), terms

    def finish(self, tokens: Tensor, attended: Tensor, terms: Terms, rows: int = 1) -> Tensor:
        assert self.mlp is not None
        tokens = torch.addcmul(tokens, terms[2], attended)
        normed = modulate(tokens, terms[3], terms[4], self.eps)
        if self.neighbours:
            normed = self.neighbours(normed.unflatten(1, (rows, -1))).flatten(1, 2)
        return torch.addcmul(tokens, terms[5], self.mlp(normed))


class Block(nn.Module, AttentionModuleMixin):
    """Joins its streams in one attention call. Without a text stream it is a DiT block."""

    _default_processor_cls = MMDiTAttnProcessor
    _available_processors: ClassVar = [MMDiTAttnProcessor]
    _supports_qkv_fusion = False  # they are fused already

    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        second = index in config.dual_attention_layers
        self.image = Stream(config, 9 if second else 6, own_attention=True, kernel=config.mlp_kernel_size)
        # Nothing reads the text after the last block, so it has no weights for writing there.
        text_terms = 2 if index == config.num_layers - 1 else 6
        self.text = Stream(config, text_terms, not config.shared_attention) if config.dual_stream else None
        self.second_attention = Projections(config) if second else None  # SD3.5's, among the image tokens only
        self.processor: Any = MMDiTAttnProcessor()

    def forward(
        self, image: Tensor, text: Tensor | None, cond: Tensor, mask: Tensor | None, rows: int
    ) -> tuple[Tensor, Tensor | None]:
        image_attention: Any = self.image.attention
        normed, image_terms = self.image.begin(image, cond)
        query, key, value = image_attention(normed)
        if self.text and text is not None:
            text_attention: Any = self.text.attention or image_attention
            normed, text_terms = self.text.begin(text, cond)
            *text_query, text_key, text_value = text_attention(normed)
            key, value = join(key, text_key), join(value, text_value)
            query = join(query, *text_query) if self.text.mlp else query
        attended = self.processor(query, key, value, mask)
        if self.text and self.text.mlp and text is not None:
            attended, read = attended.split([image.shape[1], text.shape[1]], 1)
            text = self.text.finish(text, text_attention.out(read.flatten(2)), text_terms)
        if self.second_attention and self.second_attention.out:
            parts = self.second_attention(modulate(image, image_terms[6], image_terms[7], self.image.eps))
            second = self.second_attention.out(self.processor(*parts, None).flatten(2))
            image = torch.addcmul(image, image_terms[8], second)
        return self.image.finish(image, image_attention.out(attended.flatten(2)), image_terms, rows), text


class DetailHead(nn.Module):
    """Convolutions that see the noisy image again, and so restore the fine detail that large patches lose."""

    def __init__(self, width: int, channels: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.modulation = zeroed(nn.Linear(width, 2 * channels))
        self.mix = nn.Conv2d(channels, channels, 3, padding=1)
        self.out = zeroed(nn.Conv2d(channels, outputs * stride**2, 3, padding=1))

    def forward(self, coarse: Tensor, fine: Tensor, cond: Tensor) -> Tensor:
        shift, scale = self.modulation(cond).view(len(cond), -1, 1, 1).chunk(2, 1)
        features = torch.addcmul(coarse + shift, fine, 1 + scale)
        features = features + self.mix(F.silu(features))
        return F.pixel_shuffle(self.out(F.silu(features)), self.stride)


class MMDiTTransformer2DModel(ModelMixin, ConfigMixin, PeftAdapterMixin, AttentionMixin):
    """Predicts the velocity (or, for DDPM, the noise) of a noisy image, given a class, text or nothing.

    Args:
        sample_size: The trained size, as one number or (height, width).
        class_names: The classes, in the order of their ids. The id after the last is the null label.
        text_dim: The width of text tokens, which then take the place of a label.
        pooled_dim: The width of a separate pooled text vector (SD3). Without it, the tokens are normalised and
            their mean is used.
        dual_stream: Whether the condition has a token stream. Without one the model is a DiT.
        num_query_tokens: The length of that stream when there is no text.
        prediction_type: "flow_prediction" or "epsilon".
        data_std: With it, the network is preconditioned (Karras et al. 2022) to learn only what a Gaussian misses.
        conv_channels: The width of a convolutional stem and head around the patches, or 0 for plain patches.
        shared_attention: One set of attention projections for both streams.
        position_table_size: The (rows, columns) of learned positions, cropped at the centre. Default: sin-cos.
        dual_attention_layers: Blocks with a second, image-only attention (SD3.5).
        upsample_from: The (height, width) of the small image that an upsampler is given.
        jump_embedding: Whether the model takes `jump`, and predicts the mean velocity over it.
        mlp_kernel_size: The side, odd, of the square of patches that the image stream's MLPs see.
        gaussian_head: Whether the head gives each clean value's mean and spread, and the output follows from those.
        pixel_range: Whether clean values lie in [-1, 1], so that no output may imply others.
    """

    _supports_gradient_checkpointing = True
    _repeated_blocks: ClassVar = ["Block"]
    _no_split_modules: ClassVar = ["Block"]

    @register_to_config
    def __init__(
        self,
        sample_size: int | Sequence[int] = 32,
        in_channels: int = 3,
        patch_size: int = 4,
        num_layers: int = 4,
        num_attention_heads: int = 2,
        attention_head_dim: int = 64,
        mlp_ratio: float = 4.0,
        class_names: Sequence[str] | None = None,
        text_dim: int | None = None,
        pooled_dim: int | None = None,
        dual_stream: bool = True,
        num_query_tokens: int = 2,
        prediction_type: str = "flow_prediction",
        data_std: float | None = None,
        conv_channels: int = 0,
        shared_attention: bool = False,
        output_modulation: bool = True,
        qk_norm: bool = False,
        norm_eps: float = 1e-6,
        gelu_approximation: str = "none",
        position_table_size: Sequence[int] | None = None,
        timestep_scale: float = 0.03,
        time_embed_dims: Sequence[int] | None = None,
        dual_attention_layers: Sequence[int] = (),
        upsample_from: Sequence[int] | None = None,
        jump_embedding: bool = False,
        format_version: int = FORMAT_VERSION,
        mlp_kernel_size: int = 1,
        gaussian_head: bool = False,
        pixel_range: bool = False,
    ) -> None:
        super().__init__()
        config, width = self.config, num_attention_heads * attention_head_dim
        for wrong, message in [
            (format_version > FORMAT_VERSION, f"Model format {format_version} needs a newer mmdit_diffusers."),
            (prediction_type not in ("flow_prediction", "epsilon"), f"Unknown prediction_type {prediction_type!r}."),
            (class_names and text_dim, "A model follows class_names or text_dim, not both."),
            (class_names and len(set(class_names)) < len(class_names), "class_names must differ from each other."),
            (width % 4, f"The width, heads times head width, must be a multiple of 4, not {width}."),
            (mlp_kernel_size < 1 or mlp_kernel_size % 2 == 0, f"mlp_kernel_size must be odd, not {mlp_kernel_size}."),
            (gaussian_head and not (conv_channels and data_std), "gaussian_head needs conv_channels and data_std."),
        ]:  # fmt: skip
            if wrong:
                raise ModelError(message)

        inputs, stride = in_channels * (2 if upsample_from else 1), 2 if conv_channels and patch_size % 2 == 0 else 1
        self.cell = patch_size // stride  # the side of a patch, in what the stem gives
        self.stem = nn.Conv2d(inputs, conv_channels, stride + 2, stride, 1) if conv_channels else None
        self.patch_embedding = nn.Conv2d(conv_channels or inputs, width, self.cell, self.cell)
        self.positions = nn.Parameter(0.02 * torch.randn(*position_table_size, width)) if position_table_size else None

        self.frequencies, hidden = time_embed_dims or (width, width)
        self.time_embedding = perceptron(self.frequencies, hidden, width, nn.SiLU())
        self.jump_projection = zeroed(nn.Linear(self.frequencies, width)) if jump_embedding else None
        self.label_embedding = None
        if class_names:
            self.label_embedding = nn.Embedding(len(class_names) + 1, width)
            nn.init.normal_(self.label_embedding.weight, std=0.5)
        self.pooled_embedding = perceptron(pooled_dim or text_dim, width, width, nn.SiLU()) if text_dim else None
        self.text_embedding = nn.Linear(text_dim, width) if text_dim and dual_stream else None
        self.query_tokens = (
            nn.Parameter(0.5 * torch.randn(num_query_tokens, width)) if dual_stream and not text_dim else None
        )

        self.blocks = nn.ModuleList(Block(config, index) for index in range(num_layers))
        self.final_modulation = zeroed(nn.Linear(width, 2 * width)) if output_modulation else None
        output = nn.Linear(width, self.cell**2 * (conv_channels or in_channels))
        self.output = output if conv_channels else zeroed(output)
        outputs = in_channels * (2 if gaussian_head else 1)
        self.head = DetailHead(width, conv_channels, outputs, stride) if conv_channels else None
        self.gradient_checkpointing = False

    @property
    def trained_size(self) -> tuple[int, ...]:
        size = self.config.sample_size
        return (size, size) if isinstance(size, int) else tuple(size)

    @property
    def largest_size(self) -> tuple[int, ...]:
        return tuple(
            side * self.config.patch_size for side in self.config.position_table_size or [MOST_PATCHES_A_SIDE] * 2
        )

    def noise_levels(self, timestep: Tensor) -> tuple[Tensor, Tensor]:
        """How much of the data and of the noise a noisy image holds, each as (B, 1, 1, 1)."""
        timestep = timestep.float().reshape(-1, 1, 1, 1)
        if self.config.prediction_type == "flow_prediction":
            return 1 - timestep / 1000, timestep / 1000
        kept = (1 - torch.linspace(1e-4, 0.02, 1000, device=timestep.device)).cumprod(0)[timestep.round().long()]
        return kept.sqrt(), (1 - kept).sqrt()  # Ho et al. 2020, equation 4

    def target(self, data: Tensor, noise: Tensor) -> Tensor:
        """What the model should predict for a mix of this data and this noise."""
        if self.config.prediction_type == "flow_prediction":
            return noise - data
        return noise

    def within_range(self, prediction: Tensor, noisy: Tensor, timestep: Tensor) -> Tensor:
        """The nearest prediction whose clean image can exist. Blank paper and black sky then come out exactly flat."""
        if not self.config.pixel_range:
            return prediction
        signal, noise = self.noise_levels(timestep)
        reach, noise = 1 if self.config.prediction_type == "flow_prediction" else signal, noise.clamp(min=1e-4)
        bounded = prediction.clamp((noisy - reach) / noise, (noisy + reach) / noise)
        return bounded.detach() + (prediction - prediction.detach())  # a value past its bound can still learn to return

    def embed_positions(self, rows: int, columns: int, like: Tensor) -> Tensor:
        """(rows * columns, D). Computed on the spot, because a stored table would be rounded by `.to(dtype)`."""
        if self.positions is None:
            down, across = (
                sinusoids(torch.arange(count, device=like.device), like.shape[-1] // 2, 100)
                for count in (rows, columns)
            )
            table = torch.cat([down[:, None].expand(-1, columns, -1), across.expand(rows, -1, -1)], dim=-1)
        else:
            top, left = (self.positions.shape[0] - rows) // 2, (self.positions.shape[1] - columns) // 2
            if min(top, left) < 0:
                raise ModelError(f"The learned positions reach a size of {self.largest_size}, and no further.")
            table = self.positions[top : top + rows, left : left + columns]
        return table.flatten(0, 1).to(like.dtype)

    def embed_condition(
        self, cond: Tensor, labels: Tensor | None, text: Tensor | None, mask: Tensor | None, pooled: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The condition enters twice: added to the modulation vector `cond`, and as tokens."""
        if self.pooled_embedding:
            if text is None or (self.config.pooled_dim and pooled is None):
                raise ModelError(
                    "This model needs text embeddings" + ", pooled ones too" * bool(self.config.pooled_dim)
                )
            if text.shape[-1] != self.config.text_dim:
                raise ModelError(f"Text embeddings must be {self.config.text_dim} wide, not {text.shape[-1]}.")
            if not self.config.pooled_dim or pooled is None:
                text = normalize(text.to(cond.dtype), 1e-5)  # encoders differ in scale a hundredfold
                pooled = (
                    text.mean(1)
                    if mask is None
                    else (text * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
                )
            tokens = self.text_embedding(text.to(cond.dtype)) if self.text_embedding else None
            return cond + self.pooled_embedding(pooled.to(cond.dtype)), tokens
        tokens = None if self.query_tokens is None else self.query_tokens.to(cond.dtype).expand(len(cond), -1, -1)
        if self.label_embedding is None:
            return cond, tokens
        if labels is None:
            labels = torch.full((len(cond),), self.label_embedding.num_embeddings - 1, device=cond.device)
        label = self.label_embedding(labels).to(cond.dtype)
        return cond + label, None if tokens is None else tokens + label[:, None]

    def network(self, x: Tensor, cond: Tensor, text: Tensor | None, text_mask: Tensor | None) -> Tensor:
        batch, _, height, width = x.shape
        patch, cell = self.config.patch_size, self.cell
        rows, columns = -(-height // patch), -(-width // patch)
        down, across = rows * patch - height, columns * patch - width
        if down or across:
            x = F.pad(x, (across // 2, across - across // 2, down // 2, down - down // 2))
        x = x.contiguous(memory_format=torch.channels_last)
        fine = self.stem(x) if self.stem else None
        image = self.patch_embedding(x if fine is None else F.silu(fine)).flatten(2).transpose(1, 2).contiguous()
        image = image + self.embed_positions(rows, columns, image)  # (B, rows * columns, D)

        cond = F.silu(cond)[:, None]
        mask = None
        if text is not None and text_mask is not None:
            mask = F.pad(text_mask, (rows * columns, 0), value=True)[:, None, None]
        for block in self.blocks:
            if torch.is_grad_enabled() and self.gradient_checkpointing:
                image, text = self._gradient_checkpointing_func(block, image, text, cond, mask, rows)
            else:
                image, text = block(image, text, cond, mask, rows)

        if self.final_modulation:
            shift, scale = self.final_modulation(cond).chunk(2, -1)
            image = modulate(image, shift, scale, self.config.norm_eps)
        else:
            image = normalize(image, self.config.norm_eps)
        x = self.output(image).view(batch, rows, columns, cell, cell, -1).transpose(2, 3)
        x = x.reshape(batch, rows * cell, columns * cell, -1).permute(0, 3, 1, 2)  # (B, C, H, W)
        x = self.head(x, fine, cond) if self.head else x
        return x[..., down // 2 : down // 2 + height, across // 2 : across // 2 + width]

    def forward(
        self,
        hidden_states: Tensor,
        timestep: Tensor | float,
        class_labels: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        pooled_projections: Tensor | None = None,
        low_resolution: Tensor | None = None,
        jump: Tensor | None = None,
        return_dict: bool = True,
    ) -> Transformer2DModelOutput | tuple[Tensor]:
        """`hidden_states` is (B, C, H, W), and the result has its shape and dtype. `timestep` is 1000 for noise."""
        config, x, dtype = self.config, hidden_states.float(), self.patch_embedding.weight.dtype
        timestep = torch.as_tensor(timestep, dtype=torch.float32, device=x.device).expand(len(x))
        cond = self.time_embedding(sinusoids(timestep * config.timestep_scale, self.frequencies).to(dtype))
        if self.jump_projection and jump is not None:
            cond = cond + self.jump_projection(sinusoids(jump * config.timestep_scale, self.frequencies).to(dtype))
        mask = None if encoder_attention_mask is None else encoder_attention_mask.bool()
        cond, text = self.embed_condition(cond, class_labels, encoder_hidden_states, mask, pooled_projections)

        flow, (signal, noise) = config.prediction_type == "flow_prediction", self.noise_levels(timestep)
        noisy, guess, std = x, None, config.data_std
        if config.upsample_from:  # it models what the enlarged image lacks
            if low_resolution is None:
                raise ModelError("An upsampler needs `low_resolution`.")
            guess = F.interpolate(low_resolution.float(), x.shape[2:], mode="bilinear")
            x = x - signal * guess
        spread = torch.hypot(signal * std, noise) if std else None
        scaled = x if spread is None else x / spread
        inputs = scaled if guess is None else torch.cat([scaled, guess], 1)
        output = self.network(inputs.to(dtype), cond, text, mask).float()

        def best_estimate(centred: Tensor, variance: Tensor | float) -> Tensor:
            """If the clean values were Gaussian around zero."""
            return (noise - signal * variance if flow else noise) / (signal**2 * variance + noise**2) * centred

        if config.gaussian_head:  # "flat here" is then one answer for all noise levels, not a copy of the noise
            mean, log_std = output.chunk(2, 1)
            output = best_estimate(x - signal * mean, std**2 * (2 * log_std.clamp(*LOG_STD_RANGE)).exp())
            output = output - mean if flow else output
        elif spread is not None:  # the network's part is scaled to what the estimate leaves
            output = torch.addcmul(best_estimate(x, std**2), (1 if flow else signal) * std / spread, output)
        output = output - guess if flow and guess is not None else output
        output = self.within_range(output, noisy, timestep).to(hidden_states.dtype)
        return Transformer2DModelOutput(sample=output) if return_dict else (output,)

    def set_classes(self, rows: Mapping[str, Tensor], without: Collection[str] = ()) -> None:
        """Add, replace or remove classes by name. Other rows are kept, and the null label stays last."""
        if not rows and not without:
            return
        if self.label_embedding is None:
            raise ModelError("This model has no classes to add to.")
        old = self.label_embedding.weight
        table = {
            **dict(zip(self.config.class_names, old, strict=False)),
            **{name: row.to(old) for name, row in rows.items()},
        }
        names = [name for name in table if name not in without]
        weight = torch.stack([*(table[name] for name in names), old[-1]]).detach()
        self.label_embedding.weight = nn.Parameter(weight, old.requires_grad)
        self.label_embedding.num_embeddings = len(weight)
        self.register_to_config(class_names=names)

    def variant(self, sample_size: Sequence[int], jump_embedding: bool = False) -> "MMDiTTransformer2DModel":
        """A trainable copy for another size, or with a jump input that as yet changes nothing."""
        state, changes = self.state_dict(), dict[str, Any](sample_size=list(sample_size), jump_embedding=jump_embedding)
        if small := self.config.upsample_from:
            sides = zip(small, sample_size, self.trained_size, strict=True)
            changes["upsample_from"] = [round(low * new / old) for low, new, old in sides]
        if self.positions is not None and any(map(int.__gt__, sample_size, self.largest_size)):
            changes["position_table_size"] = grid = [-(-side // self.config.patch_size) for side in sample_size]
            state["positions"] = F.interpolate(self.positions.permute(2, 0, 1)[None], grid, mode="bicubic")[0].permute(
                1, 2, 0
            )
        model = type(self).from_config(self.config, **changes)
        model.load_state_dict(model.state_dict() | state)
        return model

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike, **kwargs: Any) -> Any:
        """As in diffusers, but from safetensors only, and weights that do not fit the config are an error."""
        options = kwargs | {"use_safetensors": True, "output_loading_info": True}
        model, report = super().from_pretrained(pretrained_model_name_or_path, **options)
        for problem in ("missing", "unexpected"):
            if keys := sorted(report[f"{problem}_keys"]):
                raise ModelError(
                    f"{pretrained_model_name_or_path} has {len(keys)} {problem} weights, such as {keys[0]}."
                )
        return (model, report) if kwargs.get("output_loading_info") else model

    def save_pretrained(self, save_directory: str | os.PathLike, variant: str | None = None, **kwargs: Any) -> None:
        """A pipeline passes `variant` only to models that name it in this signature."""
        if getattr(self, "peft_config", None):
            raise ModelError("With a LoRA loaded, the weights would not load again; `fuse_lora`, then unload it.")
        super().save_pretrained(save_directory, variant=variant, **kwargs)
        shutil.copyfile(__file__, Path(save_directory, "modeling_mmdit.py"))
