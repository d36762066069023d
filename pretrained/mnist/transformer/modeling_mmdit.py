"""The multimodal diffusion transformer (Esser et al. 2024).

This file is copied into every saved pipeline, so it imports nothing from its package.
"""

import math
import os
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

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
CONTROL_PATCHES = 2  # a control token covers a square of this many patches a side
LAYOUT_KEY_SIDE = 16  # of the thumbnail by which a layout is recognised
LAYOUT_SIDE = 8  # in patches
LAYOUT_SHARPNESS = 20.0  # from a cosine to a logit
LAYOUT_GAIN = 3.0  # each is trained on a small share of the images, and so must learn faster

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


class ModelError(ValueError):
    """A config, a file or an argument that the model cannot take."""


class BlockConfig(NamedTuple):
    """The part of the model's config that every block needs."""

    heads: int
    head_width: int
    mlp_ratio: float
    mlp_kernel_size: int
    gelu_approximation: str
    norm_eps: float
    qk_norm: bool
    dual_stream: bool
    shared_attention: bool

    @property
    def width(self) -> int:
        return self.heads * self.head_width


class Modulation(NamedTuple):
    """What the condition does to one sublayer, each (B, 1, D): to its input, and to how much of its output is added."""

    shift: Tensor
    scale: Tensor
    gate: Tensor | None = None  # a stream that is only read has no output


class StreamModulation(NamedTuple):
    attention: Modulation
    mlp: Modulation | None = None
    second_attention: Modulation | None = None


class AttentionInputs(NamedTuple):
    """Each (B, tokens, heads, head width). A stream that is only read has no queries."""

    query: Tensor | None
    key: Tensor
    value: Tensor


class NoiseLevels(NamedTuple):
    """How much of the data and of the noise a noisy image holds, each (B, 1, 1, 1)."""

    signal: Tensor
    noise: Tensor


def sinusoids(values: Tensor, width: int, period: float = 10_000) -> Tensor:
    """(..., width): cosines, then sines."""
    half = width // 2
    frequencies = torch.exp(-math.log(period) * torch.arange(half, dtype=torch.float32, device=values.device) / half)
    angles = values[..., None].float() * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def normalize(tokens: Tensor, eps: float) -> Tensor:
    """CUDA's autocast would return float32, and drag all that follows along. The kernel sums in float32 anyway."""
    with torch.autocast("cuda", enabled=False):
        return F.layer_norm(tokens, tokens.shape[-1:], eps=eps)


def modulate(tokens: Tensor, modulation: Modulation, eps: float) -> Tensor:
    return torch.addcmul(modulation.shift, normalize(tokens, eps), 1 + modulation.scale)


def add_gated(tokens: Tensor, output: Tensor, modulation: Modulation) -> Tensor:
    assert modulation.gate is not None
    return torch.addcmul(tokens, modulation.gate, output)


def join_tokens(image: Tensor, text: Tensor) -> Tensor:
    """Concatenate (B, tokens, heads, head width), laid out head by head so that attention need not copy again."""
    return torch.cat([image.transpose(1, 2), text.transpose(1, 2)], 2).transpose(1, 2)


def join_streams(image: AttentionInputs, text: AttentionInputs) -> AttentionInputs:
    query = image.query
    if query is not None and text.query is not None:
        query = join_tokens(query, text.query)
    return AttentionInputs(query, join_tokens(image.key, text.key), join_tokens(image.value, text.value))


def masked_mean(tokens: Tensor, mask: Tensor | None) -> Tensor:
    """(B, D), of the tokens (B, T, D) that the mask (B, T) keeps."""
    if mask is None:
        return tokens.mean(1)
    return (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def extend_stream(tokens: Tensor | None, more: Tensor) -> Tensor:
    """New tokens go first, so that the text and its mask stay at the end."""
    return more if tokens is None else torch.cat([more.to(tokens.dtype), tokens], dim=1)


def perceptron(inputs: int, hidden: int, outputs: int, activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), activation, nn.Linear(hidden, outputs))


def zeroed(layer: Layer) -> Layer:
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
        if x.is_cpu and x.dtype == torch.bfloat16:
            # A CPU computes the exact form three times faster than tanh's, and they differ by less than the rounding.
            return F.gelu(x)
        return super().forward(x)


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
        scores_fit = query.shape[:3].numel() * key.shape[1] <= MOST_EXPLICIT_SCORES
        if query.is_cpu and value.dtype == torch.bfloat16 and scores_fit and self._attention_backend is None:
            return self.explicit_attention(query, key, value, mask)
        return dispatch_attention_fn(
            query, key, value, mask, backend=self._attention_backend, parallel_config=self._parallel_config
        )

    @staticmethod
    def explicit_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """In bf16 on a CPU, two plain products train several times faster than torch's fused kernel."""
        query, key, value = (part.transpose(1, 2).contiguous() for part in (query, key, value))
        scores = (query * query.shape[-1] ** -0.5) @ key.mT  # (B, heads, queries, keys)
        if mask is not None:
            scores = scores.masked_fill(~mask, -math.inf)
        return (scores.softmax(-1) @ value).transpose(1, 2)


class Projections(nn.Module):
    """Into and out of attention. A stream that is only read has keys and values, but no queries or output."""

    def __init__(self, config: BlockConfig, writes: bool = True) -> None:
        super().__init__()
        self.heads = config.heads
        self.parts = 3 if writes else 2
        self.qkv = nn.Linear(config.width, self.parts * config.width)
        self.query_norm = HeadNorm(config.head_width, eps=1e-6) if config.qk_norm and writes else None
        self.key_norm = HeadNorm(config.head_width, eps=1e-6) if config.qk_norm else None
        self.out = nn.Linear(config.width, config.width) if writes else None

    def forward(self, tokens: Tensor) -> AttentionInputs:
        *queries, key, value = self.qkv(tokens).unflatten(-1, (self.parts, self.heads, -1)).unbind(2)
        query = queries[0] if queries else None
        if self.query_norm:
            query = self.query_norm(query)
        if self.key_norm:
            key = self.key_norm(key)
        return AttentionInputs(query, key, value)

    def output(self, attended: Tensor) -> Tensor:
        """From (B, tokens, heads, head width) to (B, tokens, D)."""
        assert self.out is not None
        return self.out(attended.flatten(2))


class Stream(nn.Module):
    """One modality's modulation, attention projections and MLP. With no sublayers it is only read."""

    def __init__(self, config: BlockConfig, sublayers: int, own_attention: bool, kernel: int = 1) -> None:
        super().__init__()
        width = config.width
        self.eps = config.norm_eps
        self.writes = sublayers > 0
        self.terms = 3 * sublayers if self.writes else 2
        self.modulation = zeroed(nn.Linear(width, self.terms * width))
        self.attention = Projections(config, self.writes) if own_attention else None
        self.neighbours = Neighbours(width, kernel) if kernel > 1 else None
        self.mlp = None
        if self.writes:
            self.mlp = perceptron(width, int(config.mlp_ratio * width), width, GELU(config.gelu_approximation))

    def begin(self, tokens: Tensor, condition: Tensor) -> tuple[Tensor, StreamModulation]:
        """The input of attention, and the modulation of all sublayers."""
        terms = self.modulation(condition).chunk(self.terms, -1)
        modulation = StreamModulation(*(Modulation(*terms[first : first + 3]) for first in range(0, self.terms, 3)))
        return modulate(tokens, modulation.attention, self.eps), modulation

    def finish(self, tokens: Tensor, attended: Tensor, modulation: StreamModulation, rows: int = 1) -> Tensor:
        """Add the output of attention, and then that of the MLP."""
        assert self.mlp is not None and modulation.mlp is not None
        tokens = add_gated(tokens, attended, modulation.attention)
        normed = modulate(tokens, modulation.mlp, self.eps)
        if self.neighbours:
            normed = self.neighbours(normed.unflatten(1, (rows, -1))).flatten(1, 2)
        return add_gated(tokens, self.mlp(normed), modulation.mlp)


class Block(nn.Module, AttentionModuleMixin):
    """Joins its streams in one attention call. Without a text stream it is a DiT block."""

    _default_processor_cls = MMDiTAttnProcessor
    _available_processors: ClassVar = [MMDiTAttnProcessor]
    _supports_qkv_fusion = False  # they are fused already

    def __init__(self, config: BlockConfig, is_last: bool, second_attention: bool) -> None:
        super().__init__()
        self.image = Stream(config, 3 if second_attention else 2, own_attention=True, kernel=config.mlp_kernel_size)
        self.text = None
        if config.dual_stream:  # nothing reads the text after the last block, so that has no weights for writing there
            self.text = Stream(config, 0 if is_last else 2, own_attention=not config.shared_attention)
        self.second_attention = Projections(config) if second_attention else None
        self.processor: Callable[..., Tensor] = MMDiTAttnProcessor()

    def forward(
        self, image: Tensor, text: Tensor | None, condition: Tensor, mask: Tensor | None, rows: int
    ) -> tuple[Tensor, Tensor | None]:
        """`image` is (B, rows * columns, D), `text` (B, tokens, D) and `condition` (B, 1, D)."""
        image_projections = self.image.attention
        assert image_projections is not None
        normed, image_modulation = self.image.begin(image, condition)
        inputs = image_projections(normed)
        if self.text and text is not None:
            text_projections = self.text.attention or image_projections
            normed, text_modulation = self.text.begin(text, condition)
            text_inputs = text_projections(normed)
            if not self.text.writes:  # shared projections have given it queries all the same
                text_inputs = AttentionInputs(None, text_inputs.key, text_inputs.value)
            inputs = join_streams(inputs, text_inputs)

        attended = self.processor(*inputs, mask)
        if self.text and self.text.writes and text is not None:
            attended, text_attended = attended.split([image.shape[1], text.shape[1]], 1)
            text = self.text.finish(text, text_projections.output(text_attended), text_modulation)
        if image_modulation.second_attention is not None:
            image = self.attend_again(image, image_modulation.second_attention)
        return self.image.finish(image, image_projections.output(attended), image_modulation, rows), text

    def attend_again(self, image: Tensor, modulation: Modulation) -> Tensor:
        """SD3.5's second attention, among the image tokens only."""
        assert self.second_attention is not None
        inputs = self.second_attention(modulate(image, modulation, self.image.eps))
        return add_gated(image, self.second_attention.output(self.processor(*inputs, None)), modulation)


class DetailHead(nn.Module):
    """Convolutions that see the noisy image again, and so restore the fine detail that large patches lose."""

    def __init__(self, width: int, channels: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.modulation = zeroed(nn.Linear(width, 2 * channels))
        self.mix = nn.Conv2d(channels, channels, 3, padding=1)
        self.out = zeroed(nn.Conv2d(channels, outputs * stride**2, 3, padding=1))

    def forward(self, coarse: Tensor, fine: Tensor, condition: Tensor) -> Tensor:
        """From the blocks' and the stem's features, (B, channels, H / stride, W / stride), to (B, outputs, H, W)."""
        shift, scale = self.modulation(condition).view(len(condition), -1, 1, 1).chunk(2, 1)
        features = torch.addcmul(coarse + shift, fine, 1 + scale)
        features = features + self.mix(F.silu(features))
        return F.pixel_shuffle(self.out(F.silu(features)), self.stride)


class Layouts(nn.Module):
    """Learned arrangements of a whole picture, such as a sprite's pose, of which a noisy image recalls the nearest.

    Narrow blocks take very long to learn which distant parts belong together. Looking that up costs almost nothing.
    """

    def __init__(self, count: int, channels: int, width: int) -> None:
        super().__init__()
        self.outlines = nn.Parameter(0.05 * torch.randn(count, channels * LAYOUT_KEY_SIDE**2))
        self.preference = zeroed(nn.Linear(width, count))
        self.patches = nn.Parameter(torch.zeros(count, LAYOUT_SIDE**2 * width))
        self.conditions = nn.Parameter(0.5 * torch.randn(count, width))

    def recall(self, x: Tensor, condition: Tensor) -> Tensor:
        """(B, count): how much each counts for the images (B, C, H, W). Their detail decides, not their colours."""
        thumbnail = F.interpolate(x.float(), LAYOUT_KEY_SIDE, mode="bilinear", antialias=True)
        detail = thumbnail - F.avg_pool2d(thumbnail, 5, stride=1, padding=2, count_include_pad=False)
        outline = F.normalize(detail.flatten(1)).to(self.outlines.dtype)
        cosines = F.linear(outline, F.normalize(self.outlines))
        return (LAYOUT_SHARPNESS * cosines + LAYOUT_GAIN * self.preference(condition)).softmax(1)

    def forward(self, x: Tensor, condition: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        """What to add to the image's tokens (B, rows * columns, D), and to the `condition` (B, D)."""
        weights = self.recall(x, condition)
        grid = (weights @ self.patches).view(len(x), LAYOUT_SIDE, LAYOUT_SIDE, -1).permute(0, 3, 1, 2)
        tokens = F.interpolate(grid, (rows, columns), mode="nearest-exact").flatten(2).transpose(1, 2)
        return LAYOUT_GAIN * tokens, weights @ self.conditions


class AttributeEmbedding(nn.ModuleList):
    """A token for each attribute. A missing one has features of zero, which leaves its layer's bias."""

    def __init__(self, attributes: Sequence[Mapping[str, Any]], width: int) -> None:
        super().__init__(nn.Linear(attribute["features"], width) for attribute in attributes)
        self.sizes: list[int] = [attribute["features"] for attribute in attributes]

    def forward(self, features: Tensor) -> Tensor:
        """From (B, the features of all attributes) to (B, attributes, D)."""
        parts = features.split(self.sizes, dim=1)
        return torch.stack([layer(part) for layer, part in zip(self, parts, strict=True)], dim=1)


class Preconditioning:
    """What surrounds the network in one call (Karras et al. 2022, section 5).

    The network's input is scaled to unit variance. Its output corrects the prediction that would be exact if the data
    were Gaussian, with a standard deviation of `data_std`; without that figure, its output is the prediction itself.
    An upsampler passes its enlarged picture as `guess`, and the network then models only what that lacks.
    """

    def __init__(
        self, noisy: Tensor, levels: NoiseLevels, is_flow: bool, data_std: float | None, guess: Tensor | None
    ) -> None:
        self.signal, self.noise = levels
        self.is_flow = is_flow
        self.data_std = data_std
        self.guess = guess
        self.centred = noisy if guess is None else noisy - self.signal * guess
        self.noisy_std = torch.hypot(self.signal * data_std, self.noise) if data_std else None

    def network_input(self) -> Tensor:
        scaled = self.centred if self.noisy_std is None else self.centred / self.noisy_std
        if self.guess is None:
            return scaled
        return torch.cat([scaled, self.guess], 1)

    def gaussian_prediction(self, centred: Tensor, variance: Tensor | float) -> Tensor:
        """The best prediction there is, if clean values are Gaussian around zero with this variance."""
        covariance = self.noise - self.signal * variance if self.is_flow else self.noise  # of target and noisy value
        return covariance / (self.signal**2 * variance + self.noise**2) * centred

    def from_correction(self, output: Tensor) -> Tensor:
        if self.data_std is None or self.noisy_std is None:
            return self.with_mean(output, self.guess)
        error_std = (1 if self.is_flow else self.signal) * self.data_std / self.noisy_std
        prediction = torch.addcmul(self.gaussian_prediction(self.centred, self.data_std**2), error_std, output)
        return self.with_mean(prediction, self.guess)

    def from_gaussian(self, output: Tensor) -> Tensor:
        """`output` holds a mean and a log standard deviation for each clean value.

        To draw a flat area, the network then gives a constant. Otherwise it would have to copy the noise from its
        input to its output, ever more exactly as the noise gets fainter.
        """
        assert self.data_std is not None
        mean, log_std = output.chunk(2, 1)
        variance = self.data_std**2 * (2 * F.hardtanh(log_std, *LOG_STD_RANGE)).exp()
        prediction = self.gaussian_prediction(self.centred - self.signal * mean, variance)
        return self.with_mean(self.with_mean(prediction, mean), self.guess)

    def with_mean(self, prediction: Tensor, mean: Tensor | None) -> Tensor:
        """A velocity is the noise minus the data, and so shifts with the data's mean. A predicted noise does not."""
        if self.is_flow and mean is not None:
            return prediction - mean
        return prediction


class MMDiTTransformer2DModel(ModelMixin, ConfigMixin, PeftAdapterMixin, AttentionMixin):
    """Predicts the velocity (or, for DDPM, the noise) of a noisy image, given a class, text, attributes or a picture.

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
        attributes: For each its `name`, `kind` and number of `features`, with what the pipeline needs to compute those.
        control: Of the picture that the model follows: each channel's `mean` and `std`, and the `factor` by which its
            sides are longer than those of the model's input.
        num_layouts: How many arrangements of a whole picture it can learn and recall.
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
        attributes: Sequence[Mapping[str, Any]] | None = None,
        control: Mapping[str, Any] | None = None,
        num_layouts: int = 0,
    ) -> None:
        super().__init__()
        self.check_config()
        width = num_attention_heads * attention_head_dim

        # The order in which layers are made decides the weights that a seed gives.
        control_channels = len(control["mean"]) * control["factor"] ** 2 if control else 0
        input_channels = in_channels + (in_channels if upsample_from else control_channels)
        stride = 2 if conv_channels and patch_size % 2 == 0 else 1
        self.cell = patch_size // stride  # the side of a patch, in what the stem gives
        self.stem = nn.Conv2d(input_channels, conv_channels, stride + 2, stride, 1) if conv_channels else None
        self.patch_embedding = nn.Conv2d(conv_channels or input_channels, width, self.cell, self.cell)
        self.positions = nn.Parameter(0.02 * torch.randn(*position_table_size, width)) if position_table_size else None

        self.frequencies, hidden_width = time_embed_dims or (width, width)
        self.time_embedding = perceptron(self.frequencies, hidden_width, width, nn.SiLU())
        self.jump_projection = zeroed(nn.Linear(self.frequencies, width)) if jump_embedding else None

        self.label_embedding = None
        self.pooled_embedding = None
        self.text_embedding = None
        self.query_tokens = None
        if class_names:
            self.label_embedding = nn.Embedding(len(class_names) + 1, width)
            nn.init.normal_(self.label_embedding.weight, std=0.5)
        if text_dim:
            self.pooled_embedding = perceptron(pooled_dim or text_dim, width, width, nn.SiLU())
        if dual_stream and text_dim:
            self.text_embedding = nn.Linear(text_dim, width)
        elif dual_stream:
            self.query_tokens = nn.Parameter(0.5 * torch.randn(num_query_tokens, width))

        self.attribute_embedding = AttributeEmbedding(attributes, width) if attributes else None
        self.control_embedding = None
        if control and dual_stream:
            side = CONTROL_PATCHES * patch_size
            self.control_embedding = nn.Conv2d(control_channels, width, side, side)

        block_config = BlockConfig(
            heads=num_attention_heads,
            head_width=attention_head_dim,
            mlp_ratio=mlp_ratio,
            mlp_kernel_size=mlp_kernel_size,
            gelu_approximation=gelu_approximation,
            norm_eps=norm_eps,
            qk_norm=qk_norm,
            dual_stream=dual_stream,
            shared_attention=shared_attention,
        )
        self.blocks = nn.ModuleList(
            Block(block_config, is_last=index == num_layers - 1, second_attention=index in dual_attention_layers)
            for index in range(num_layers)
        )

        self.final_modulation = zeroed(nn.Linear(width, 2 * width)) if output_modulation else None
        self.output = nn.Linear(width, self.cell**2 * (conv_channels or in_channels))
        self.head = None
        if conv_channels:
            self.head = DetailHead(width, conv_channels, 2 * in_channels if gaussian_head else in_channels, stride)
        else:
            zeroed(self.output)
        self.layouts = Layouts(num_layouts, input_channels, width) if num_layouts else None
        # The trainer sets this, to say how each image was augmented. It has no bias, so sampling does without it.
        self.augmentation_projection: nn.Linear | None = None
        self.gradient_checkpointing = False

    def check_config(self) -> None:
        config = self.config
        width = config.num_attention_heads * config.attention_head_dim
        if config.format_version > FORMAT_VERSION:
            raise ModelError(f"Model format {config.format_version} needs a newer mmdit_diffusers.")
        if config.prediction_type not in ("flow_prediction", "epsilon"):
            raise ModelError(f"Unknown prediction_type {config.prediction_type!r}.")
        if config.class_names and config.text_dim:
            raise ModelError("A model follows class_names or text_dim, not both.")
        if config.class_names and len(set(config.class_names)) < len(config.class_names):
            raise ModelError("class_names must differ from each other.")
        if config.control and config.upsample_from:
            raise ModelError("A model has a control or upsample_from, not both.")
        if width % 4:
            raise ModelError(f"The width, heads times head width, must be a multiple of 4, not {width}.")
        if config.mlp_kernel_size < 1 or config.mlp_kernel_size % 2 == 0:
            raise ModelError(f"mlp_kernel_size must be odd, not {config.mlp_kernel_size}.")
        if config.gaussian_head and not (config.conv_channels and config.data_std):
            raise ModelError("gaussian_head needs conv_channels and data_std.")

    @property
    def is_flow(self) -> bool:
        return self.config.prediction_type == "flow_prediction"

    @property
    def trained_size(self) -> tuple[int, ...]:
        size = self.config.sample_size
        return (size, size) if isinstance(size, int) else tuple(size)

    @property
    def largest_size(self) -> tuple[int, ...]:
        patches = self.config.position_table_size or (MOST_PATCHES_A_SIDE, MOST_PATCHES_A_SIDE)
        return tuple(count * self.config.patch_size for count in patches)

    def noise_levels(self, timestep: Tensor) -> NoiseLevels:
        timestep = timestep.float().reshape(-1, 1, 1, 1)
        if self.is_flow:
            return NoiseLevels(signal=1 - timestep / 1000, noise=timestep / 1000)
        betas = torch.linspace(1e-4, 0.02, 1000, device=timestep.device)
        alpha_bar = (1 - betas).cumprod(0)[timestep.round().long()]  # Ho et al. 2020, equation 4
        return NoiseLevels(signal=alpha_bar.sqrt(), noise=(1 - alpha_bar).sqrt())

    def target(self, data: Tensor, noise: Tensor) -> Tensor:
        """What the model should predict for a mix of this data and this noise."""
        return noise - data if self.is_flow else noise

    def within_range(self, prediction: Tensor, noisy: Tensor, timestep: Tensor) -> Tensor:
        """The nearest prediction whose clean image can exist. Blank paper and black sky then come out exactly flat."""
        if not self.config.pixel_range:
            return prediction
        signal, noise = self.noise_levels(timestep)
        noise = noise.clamp(min=1e-4)
        reach = 1 if self.is_flow else signal
        bounded = prediction.clamp((noisy - reach) / noise, (noisy + reach) / noise)
        return bounded.detach() + (prediction - prediction.detach())  # a value past its bound can still learn to return

    def embed_positions(self, rows: int, columns: int, like: Tensor) -> Tensor:
        """(rows * columns, D). Computed on the spot, because a stored table would be rounded by `.to(dtype)`."""
        if self.positions is None:
            half = like.shape[-1] // 2
            down = sinusoids(torch.arange(rows, device=like.device), half, period=100)
            across = sinusoids(torch.arange(columns, device=like.device), half, period=100)
            table = torch.cat([down[:, None].expand(-1, columns, -1), across.expand(rows, -1, -1)], dim=-1)
        else:
            top = (self.positions.shape[0] - rows) // 2
            left = (self.positions.shape[1] - columns) // 2
            if min(top, left) < 0:
                raise ModelError(f"The learned positions reach a size of {self.largest_size}, and no further.")
            table = self.positions[top : top + rows, left : left + columns]
        return table.flatten(0, 1).to(like.dtype)

    def embed_time(self, timestep: Tensor, jump: Tensor | None, dtype: torch.dtype) -> Tensor:
        """(B, D)"""
        scale = self.config.timestep_scale
        embedding = self.time_embedding(sinusoids(timestep * scale, self.frequencies).to(dtype))
        if self.jump_projection and jump is not None:
            embedding = embedding + self.jump_projection(sinusoids(jump * scale, self.frequencies).to(dtype))
        return embedding

    def embed_text(
        self, condition: Tensor, text: Tensor | None, mask: Tensor | None, pooled: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Text enters twice: added to the `condition` (B, D) that modulates, and as the second stream's tokens."""
        assert self.pooled_embedding is not None
        if text is None:
            raise ModelError("This model needs text embeddings.")
        if text.shape[-1] != self.config.text_dim:
            raise ModelError(f"Text embeddings must be {self.config.text_dim} wide, not {text.shape[-1]}.")
        text = text.to(condition.dtype)
        if not self.config.pooled_dim:
            text = normalize(text, eps=1e-5)  # encoders differ in scale a hundredfold
            pooled = masked_mean(text, mask)
        if pooled is None:
            raise ModelError("This model needs text embeddings, pooled ones too.")
        tokens = self.text_embedding(text) if self.text_embedding else None
        return condition + self.pooled_embedding(pooled.to(condition.dtype)), tokens

    def embed_labels(self, condition: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """A label also enters twice: added to the `condition`, and to the second stream's learned tokens."""
        tokens = None
        if self.query_tokens is not None:
            tokens = self.query_tokens.to(condition.dtype).expand(len(condition), -1, -1)
        if self.label_embedding is None:
            return condition, tokens
        if labels is None:
            null_label = self.label_embedding.num_embeddings - 1
            labels = torch.full((len(condition),), null_label, device=condition.device)
        embedding = self.label_embedding(labels).to(condition.dtype)
        if tokens is not None:
            tokens = tokens + embedding[:, None]
        return condition + embedding, tokens

    def embed_attributes(
        self, condition: Tensor, tokens: Tensor | None, features: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """As for a label. Without `features`, all attributes are missing."""
        assert self.attribute_embedding is not None
        if features is None:
            features = condition.new_zeros(len(condition), sum(self.attribute_embedding.sizes))
        embedded = self.attribute_embedding(features.to(condition.dtype))
        condition = condition + embedded.sum(1) / math.sqrt(embedded.shape[1])
        return condition, extend_stream(tokens, embedded) if self.config.dual_stream else None

    def control_planes(self, control: Tensor) -> Tensor:
        """Standardised, so that a faint mask counts as much as a photograph, and folded to the input's size."""
        planes = zip(control.float().unbind(1), self.config.control["mean"], self.config.control["std"], strict=True)
        standardised = torch.stack([(plane - mean) / std for plane, mean, std in planes], dim=1)
        return F.pixel_unshuffle(standardised, self.config.control["factor"])

    def embed_control(self, planes: Tensor) -> Tensor:
        """(B, tokens, D), each with the mean position of the patches that it covers."""
        assert self.control_embedding is not None
        height, width = planes.shape[2:]
        side = self.control_embedding.stride[0]
        tokens = self.control_embedding(F.pad(planes, (0, -width % side, 0, -height % side)))
        rows, columns = (math.ceil(length / self.config.patch_size) for length in (height, width))
        positions = self.embed_positions(rows, columns, tokens.movedim(1, -1)).T.unflatten(1, (rows, columns))
        return (tokens + F.avg_pool2d(positions, CONTROL_PATCHES, ceil_mode=True)).flatten(2).transpose(1, 2)

    def network(self, x: Tensor, condition: Tensor, text: Tensor | None, text_mask: Tensor | None) -> Tensor:
        """From (B, C, H, W) to (B, outputs, H, W). A size that the patch does not divide is padded inside."""
        height, width = x.shape[2:]
        extra_height = -height % self.config.patch_size
        extra_width = -width % self.config.patch_size
        top = extra_height // 2
        left = extra_width // 2
        if extra_height or extra_width:
            x = F.pad(x, (left, extra_width - left, top, extra_height - top))
        x = x.contiguous(memory_format=torch.channels_last)

        fine = self.stem(x) if self.stem else None
        patches = self.patch_embedding(x if fine is None else F.silu(fine))  # (B, D, rows, columns)
        rows, columns = patches.shape[2:]
        image = patches.flatten(2).transpose(1, 2).contiguous()  # (B, rows * columns, D)
        image = image + self.embed_positions(rows, columns, image)
        if self.layouts:
            recalled_tokens, recalled_condition = self.layouts(x, condition, rows, columns)
            image = image + recalled_tokens.to(image.dtype)
            condition = condition + recalled_condition

        condition = F.silu(condition)[:, None]  # (B, 1, D)
        image = self.run_blocks(image, text, condition, text_mask, rows)
        x = self.unpatchify(image, condition, rows, columns)
        if self.head:
            x = self.head(x, fine, condition)
        return x[..., top : top + height, left : left + width]

    def run_blocks(
        self, image: Tensor, text: Tensor | None, condition: Tensor, text_mask: Tensor | None, rows: int
    ) -> Tensor:
        mask = None
        if text is not None and text_mask is not None:
            unmasked = image.shape[1] + text.shape[1] - text_mask.shape[1]
            mask = F.pad(text_mask, (unmasked, 0), value=True)[:, None, None]  # (B, 1, 1, all tokens)
        for block in self.blocks:
            if torch.is_grad_enabled() and self.gradient_checkpointing:
                image, text = self._gradient_checkpointing_func(block, image, text, condition, mask, rows)
            else:
                image, text = block(image, text, condition, mask, rows)
        return image

    def unpatchify(self, image: Tensor, condition: Tensor, rows: int, columns: int) -> Tensor:
        """From (B, rows * columns, D) to (B, channels, rows * cell, columns * cell)."""
        if self.final_modulation:
            image = modulate(image, Modulation(*self.final_modulation(condition).chunk(2, -1)), self.config.norm_eps)
        else:
            image = normalize(image, self.config.norm_eps)
        cell = self.cell
        cells = self.output(image).view(len(image), rows, columns, cell, cell, -1)
        return cells.transpose(2, 3).reshape(len(image), rows * cell, columns * cell, -1).permute(0, 3, 1, 2)

    def forward(
        self,
        hidden_states: Tensor,
        timestep: Tensor | float,
        class_labels: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        pooled_projections: Tensor | None = None,
        control: Tensor | None = None,
        jump: Tensor | None = None,
        return_dict: bool = True,
        augmentation: Tensor | None = None,
        attributes: Tensor | None = None,
    ) -> Transformer2DModelOutput | tuple[Tensor]:
        """`hidden_states` is (B, C, H, W), and the result has its shape and dtype. `timestep` is 1000 for noise.

        `control`, in [-1, 1], is the picture to follow. For an upsampler that is the small picture.
        """
        noisy = hidden_states.float().contiguous()  # with so few channels last, arithmetic is not vectorised
        dtype = self.patch_embedding.weight.dtype
        timestep = torch.as_tensor(timestep, dtype=torch.float32, device=noisy.device).expand(len(noisy))
        text_mask = None if encoder_attention_mask is None else encoder_attention_mask.bool()

        condition = self.embed_time(timestep, jump, dtype)
        if self.augmentation_projection and augmentation is not None:
            condition = condition + self.augmentation_projection(augmentation.to(dtype))
        if self.config.text_dim:
            condition, tokens = self.embed_text(condition, encoder_hidden_states, text_mask, pooled_projections)
        else:
            condition, tokens = self.embed_labels(condition, class_labels)
        if self.attribute_embedding:
            condition, tokens = self.embed_attributes(condition, tokens, attributes)

        guess = None
        planes = None
        if self.config.upsample_from or self.config.control:
            if control is None:
                raise ModelError("This model follows a picture, so it needs `control`.")
            if self.config.upsample_from:
                guess = F.interpolate(control.float(), noisy.shape[2:], mode="bilinear")
            else:
                planes = self.control_planes(control).to(dtype)
        if self.control_embedding and planes is not None:
            tokens = extend_stream(tokens, self.embed_control(planes))

        around = Preconditioning(noisy, self.noise_levels(timestep), self.is_flow, self.config.data_std, guess)
        network_input = around.network_input().to(dtype)
        if planes is not None:  # the tokens are coarse, so its detail comes in beside the noisy image
            network_input = torch.cat([network_input, planes], dim=1)
        output = self.network(network_input, condition, tokens, text_mask).contiguous().float()
        prediction = around.from_gaussian(output) if self.config.gaussian_head else around.from_correction(output)
        prediction = self.within_range(prediction, noisy, timestep).to(hidden_states.dtype)
        return Transformer2DModelOutput(sample=prediction) if return_dict else (prediction,)

    def set_classes(self, rows: Mapping[str, Tensor], without: Collection[str] = ()) -> None:
        """Add, replace or remove classes by name. Other rows are kept, and the null label stays last."""
        if not rows and not without:
            return
        if self.label_embedding is None:
            raise ModelError("This model has no classes to add to.")
        old = self.label_embedding.weight
        table = dict(zip(self.config.class_names, old[:-1], strict=True))
        table |= {name: row.to(old) for name, row in rows.items()}
        names = [name for name in table if name not in without]
        weight = torch.stack([*(table[name] for name in names), old[-1]]).detach()
        self.label_embedding.weight = nn.Parameter(weight, old.requires_grad)
        self.label_embedding.num_embeddings = len(weight)
        self.register_to_config(class_names=names)

    def variant(self, sample_size: Sequence[int], jump_embedding: bool = False) -> Self:
        """A trainable copy for another size, or with a jump input that as yet changes nothing."""
        state = self.state_dict()
        changes: dict[str, object] = {"sample_size": list(sample_size), "jump_embedding": jump_embedding}
        if self.config.upsample_from:
            sides = zip(self.config.upsample_from, sample_size, self.trained_size, strict=True)
            changes["upsample_from"] = [round(small * new / old) for small, new, old in sides]
        outgrown = any(new > largest for new, largest in zip(sample_size, self.largest_size, strict=True))
        if self.positions is not None and outgrown:
            table_size = [math.ceil(side / self.config.patch_size) for side in sample_size]
            changes["position_table_size"] = table_size
            table = self.positions.permute(2, 0, 1)[None]  # (1, D, rows, columns)
            state["positions"] = F.interpolate(table, table_size, mode="bicubic")[0].permute(1, 2, 0)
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
