"""How large a model and a batch the data, the machine and the budget allow. Nothing here knows a data set's name.

Costs are counted, not timed: a timing would pick another model on every run.
"""

import math
from dataclasses import dataclass, replace

from ..config.training import TrainConfig
from ..hardware import Machine
from ..inputs import Inputs
from ..modeling_mmdit import CONTROL_PATCHES
from .presets import ARTICLE_PRESETS, AUTOMATIC, RECOMPUTE_PARAMETERS, SIZES, Size

LEAST_SAMPLES = 60_000  # that the smallest model needs to see; a larger one needs more
CPU_BATCH = 64  # of all processes together, since they share the cores
LEAST_CPU_BATCH = 16
GPU_BATCH = 256  # for each device: with fewer, a small model's step is no shorter
LEAST_GPU_BATCH = 32
MOST_GLOBAL_BATCH = 2048  # beyond it, more images a step hardly save steps
ARTICLE_BATCH = 256
SD3_BATCH = 4  # as in diffusers' DreamBooth example; the engine splits it if memory is short
KERNELS_A_STEP = 500  # outside the blocks, with the optimizer's
KERNELS_A_BLOCK = 200
USUAL_TEXT_TOKENS = 16
QUERY_TOKENS = 2
# After more passes than this, even augmented runs draw their training pictures again, if not pixel for pixel.
MOST_PASSES = 1000
RICH_VALUES = 2000  # in a picture: colour at 32 pixels a side has more, and grey fewer
LEAST_STEPS = 300  # that any model needs, however few its pictures


@dataclass(frozen=True)
class Plan:
    size: Size
    patch_size: int
    batch_size: int  # of all processes and accumulation steps together
    step_seconds: float  # nominal
    steps: float  # that the budget pays for, at that pace


@dataclass(frozen=True)
class Planner:
    config: TrainConfig
    inputs: Inputs
    machine: Machine

    def plan(self) -> Plan:
        size = self.given_size(self.choose_size())
        batch_size = self.batch_size(size)
        steps = self.samples_seen(size, batch_size) / batch_size
        return Plan(size, self.patch_size(size), batch_size, self.step_seconds(size, batch_size), steps)

    def choose_size(self) -> Size:
        """The largest that the budget can train and that the data can fill, unless it is given."""
        if self.inputs.base:
            model = self.inputs.base.transformer
            tokens = math.ceil(math.prod(self.inputs.model_size) / model.config.patch_size**2)
            return Size(model.config.num_layers, model.output.in_features, tokens, model.config.conv_channels)
        if self.config.model.preset in SIZES:
            return SIZES[self.config.model.preset]
        smallest, *larger = (SIZES[name] for name in AUTOMATIC)
        data_values = self.inputs.data.total * math.prod(self.inputs.data.shape[1:])
        for size in reversed(larger):
            needed = LEAST_SAMPLES * (size.parameters / smallest.parameters) ** 0.75
            if size.parameters <= data_values / 2 and self.samples_seen(size, self.batch_size(size)) >= needed:
                return size
        return smallest

    def given_size(self, usual: Size) -> Size:
        """With the depth and width of --model_config. Without --preset, the rest is that of the nearest preset."""
        if not self.inputs.architecture.keys() & {"num_layers", "num_attention_heads", "attention_head_dim"}:
            return usual
        given = usual.config() | self.inputs.architecture
        layers = given["num_layers"]
        width = given["num_attention_heads"] * given["attention_head_dim"]
        shaped = replace(usual, layers=layers, width=width, head_width=given["attention_head_dim"])
        if self.config.model.preset:
            return shaped
        nearest = min(SIZES.values(), key=lambda size: abs(math.log(size.parameters / shaped.parameters)))
        return replace(nearest, layers=layers, width=width, head_width=shaped.head_width)

    def count_patches(self, patch_size: int) -> int:
        return math.prod(math.ceil(side / patch_size) for side in self.inputs.model_size)

    def count_tokens(self, size: Size, text_tokens: int) -> float:
        """Of both streams."""
        data = self.inputs.data
        patches = self.count_patches(self.patch_size(size))
        control_tokens = patches / CONTROL_PATCHES**2 if data.is_paired else 0
        own_tokens = text_tokens if self.inputs.text_encoder else QUERY_TOKENS
        return patches + control_tokens + own_tokens + len(data.attribute_kinds)

    def patch_size(self, size: Size) -> int:
        if given := self.config.model.patch_size or self.inputs.architecture.get("patch_size"):
            return given
        patch_size = 2
        while self.count_patches(patch_size) > 1.6 * size.tokens:
            patch_size *= 2
        return patch_size

    def batch_size(self, size: Size) -> int:
        asked = self.config.optimization
        passes = self.machine.devices * asked.gradient_accumulation_steps
        if asked.train_batch_size:
            return passes * asked.train_batch_size
        if self.inputs.is_sd3:
            return passes * math.ceil(SD3_BATCH / passes)
        return passes * min(math.ceil(self.usual_batch_size() / passes), self.images_that_fit(size))

    def usual_batch_size(self) -> int:
        if self.config.model.preset in ARTICLE_PRESETS:
            return ARTICLE_BATCH
        if self.machine.device_type == "cpu":
            batch_size = self.cpu_batch_size()
        else:
            each = max(LEAST_GPU_BATCH, min(GPU_BATCH, MOST_GLOBAL_BATCH // self.machine.devices))
            batch_size = each * self.machine.devices
        if self.config.model.objective == "vae":
            return batch_size // 4
        return batch_size

    def cpu_batch_size(self) -> int:
        """Half as many for each doubling of the side from 32 on, so that a few minutes still pay for enough steps."""
        doublings = round(math.log2(math.prod(self.inputs.model_size) / 32**2) / 2)
        return max(LEAST_CPU_BATCH, CPU_BATCH // 2 ** max(0, doublings))

    def images_that_fit(self, size: Size) -> int:
        """A power of two whose activations take, by a rough count, under half of a device's memory."""
        pixels = math.prod(self.inputs.model_size)
        tokens = self.count_tokens(size, self.inputs.max_sequence_length)
        if size.parameters >= RECOMPUTE_PARAMETERS or self.config.device.gradient_checkpointing:
            copies = 24 + size.layers
        else:
            copies = 24 * size.layers
        values = tokens * size.width * copies + 3 * pixels * size.conv_channels
        value_bytes = 4 if self.machine.precision == "no" else 2
        images = self.machine.memory / 2 / (values * value_bytes)
        return 2 ** max(0, math.floor(math.log2(images)))

    def image_flops(self, size: Size) -> float:
        """Forward and backward."""
        tokens = self.count_tokens(size, USUAL_TEXT_TOKENS)
        blocks = size.layers * tokens * (12 * size.width**2 + 2 * tokens * size.width)
        stem_pixels = math.prod(self.inputs.model_size) / 4
        convolutions = stem_pixels * size.conv_channels * (9 * size.conv_channels + 2 * size.width)
        return 6 * (blocks + convolutions)

    def step_seconds(self, size: Size, batch_size: int) -> float:
        machine = self.machine
        seconds = batch_size * self.image_flops(size) / (machine.devices * machine.flops)
        seconds += machine.kernel_seconds * (KERNELS_A_STEP + KERNELS_A_BLOCK * size.layers)
        if machine.devices > 1:  # each sends and receives its float32 gradients
            seconds += 8 * size.parameters / machine.link_bytes_per_second
        return seconds

    def samples_seen(self, size: Size, batch_size: int) -> float:
        """About how many the budget pays for."""
        budget = self.config.budget
        limits = []
        if budget.minutes:
            limits.append(60 * budget.minutes * batch_size / self.step_seconds(size, batch_size))
        if budget.max_train_steps:
            limits.append(budget.max_train_steps * batch_size)
        if budget.num_train_epochs:
            limits.append(budget.num_train_epochs * self.inputs.data.total)
        if self.could_memorise and not self.config.hub.allow_copies:
            limits.append(self.most_steps(batch_size) * batch_size)
        return min(limits)

    @property
    def could_memorise(self) -> bool:
        """Whether it learns to draw from the data, in the default way."""
        asked = self.config.model
        base = self.inputs.base
        upsamples = asked.upsample_from or (base and base.transformer.config.upsample_from)
        return not (upsamples or asked.objective == "vae" or asked.distill_from or asked.preset in ARTICLE_PRESETS)

    @property
    def draws_rich_pictures(self) -> bool:
        """Whether a new flow must invent pictures of many pixels, with no text or picture to go by.

        Deep images do not count: they are measurements, whose statistics matter more than their look.
        """
        asked = self.config.model
        inputs = self.inputs
        is_led = inputs.text_encoder or inputs.data.is_paired or asked.upsample_from
        is_new_flow = asked.objective == "flow" and not inputs.base and asked.preset not in ARTICLE_PRESETS
        is_rich = math.prod(inputs.data.shape[1:]) >= RICH_VALUES and not inputs.data.pixel_format.get("dtype")
        return is_new_flow and is_rich and not (is_led or inputs.vae)

    def is_cramped(self, size: Size) -> bool:
        """Whether the model can learn only a part of what its pictures hold, so that the recipe must choose which."""
        return self.draws_rich_pictures and size.parameters <= SIZES["tiny"].parameters

    def most_steps(self, batch_size: int) -> int:
        """With large batches, copying comes after a number of steps and not of passes (Bonnaire et al. 2025)."""
        return max(LEAST_STEPS, math.ceil(MOST_PASSES * self.inputs.data.total / min(batch_size, CPU_BATCH)))
