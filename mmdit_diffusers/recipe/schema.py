"""The recipe. It is chosen once and saved with the run, which then depends on no default of the package.

So no field has a default. The numbers that define a saved model itself, such as DDPM's betas or an upsampler's input
noise, are part of its format and live in the two shipped files.
"""

from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from typing import Literal, Self, TypeVar, get_args, get_type_hints

from ..storage import Json

T = TypeVar("T")


@dataclass(frozen=True)
class HeldOut:
    """The images kept out of training for validation, when the data has no split of its own."""

    share: float
    most: int


@dataclass(frozen=True)
class Batching:
    batch_size: int  # of all processes and accumulation steps together
    seed: int
    random_flip: bool
    condition_dropout: float
    noise_block: int  # samples that share a random generator
    class_repeats: dict[str, int]  # how often a pass shows each picture of these classes
    held_out: HeldOut | None


@dataclass(frozen=True)
class Schedule:
    """Warm up, hold, then fall to zero at the end of the budget."""

    learning_rate: float
    warmup_steps: int
    warmup_share: float  # of the budget, at most
    decay_share: float  # of the budget; 0 keeps the rate constant
    decay_shape: Literal["linear", "cosine"]


@dataclass(frozen=True)
class AdamW:
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


@dataclass(frozen=True)
class Whitening:
    memory: float  # of the covariance, from one refresh to the next
    damping: float  # relative to the mean eigenvalue; it bounds how far a rare direction is magnified
    onset_steps: int  # until then the damping is far higher
    most_inputs: int  # a matrix with more is not whitened
    early_interval: int  # steps between refreshes
    late_interval: int
    late_from_step: int


@dataclass(frozen=True)
class Muon:
    momentum: float
    newton_schulz_coefficients: list[float]
    newton_schulz_steps: int
    update_rms: float  # at a learning rate of 1
    weight_decay: float
    whitening: Whitening | None


@dataclass(frozen=True)
class Optimization:
    adamw: AdamW
    muon: Muon | None  # for the matrices; without it, AdamW has them too
    max_grad_norm: float
    ema_power: float
    ema_decay: float | None  # a constant one, in place of the power


@dataclass(frozen=True)
class Denoising:
    logit_mean: float | None  # of a flow's logit-normal sigma; None is uniform
    logit_std: float


@dataclass(frozen=True)
class Augmentation:
    probability: float  # of each change by itself
    zoom_std: float  # in octaves
    most_degrees: float
    shift_std: float  # as a share of the side
    colour_std: float  # of an offset to each channel, whose range is 2
    text_noise: float  # the most that is added to a caption's embeddings, relative to their own spread


@dataclass(frozen=True)
class Guide:
    """When the guide stops following the average."""

    share: float  # of the budget
    least_steps: int  # or this late, so that it has learnt something,
    most_share: float  # but no later than this


@dataclass(frozen=True)
class Overfitting:
    """How a run avoids learning its images by heart, unless it is allowed to."""

    most_steps: int  # a longer budget is cut to this
    first_check: int | None  # the step at which samples are first checked for copies; a paired model's never are
    check_growth: float  # of the step, from one check to the next
    samples: int
    confirming_samples: int


@dataclass(frozen=True)
class Distillation:
    teacher_steps: int


@dataclass(frozen=True)
class Autoencoding:
    kl_weight: float


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: int
    layer_types: list[str]  # names in torch.nn
    layer_names: str  # a regular expression


@dataclass(frozen=True)
class Sampling:
    """The defaults of the saved pipeline."""

    flow_scheduler: Literal["euler", "second_order_euler", "dpm_solver"]
    shift: float
    num_inference_steps: int
    guidance_scale: float
    balanced_guidance: bool


@dataclass(frozen=True, kw_only=True)
class Recipe:
    model: dict[str, Json]  # the config of a new model; empty when there is a base
    lora: Lora | None
    augmentation: Augmentation | None
    guide: Guide | None  # without one of its own, a run hands its base's on
    overfitting: Overfitting | None
    batching: Batching
    schedule: Schedule
    optimization: Optimization
    sampling: Sampling
    # One of these three is set.
    denoising: Denoising | None
    distillation: Distillation | None
    autoencoding: Autoencoding | None

    @classmethod
    def from_dict(cls, values: Mapping[str, Json]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        return rebuild(cls, values)

    def summary(self) -> str:
        words = []
        if "patch_size" in self.model:
            width = self.model["num_attention_heads"] * self.model["attention_head_dim"]
            words += [f"width {width}", f"depth {self.model['num_layers']}", f"patch {self.model['patch_size']}"]
        optimizer = "Muon" if self.optimization.muon else "AdamW"
        words += [f"batch {self.batching.batch_size}", f"{optimizer} at {self.schedule.learning_rate:.2g}"]
        if self.augmentation:
            words.append(f"augmentation {self.augmentation.probability:.2g}")
        return ", ".join(words)


def rebuild(kind: type[T], values: Mapping[str, Json]) -> T:
    arguments = dict(values)
    for name, annotation in get_type_hints(kind).items():
        for option in get_args(annotation) or [annotation]:
            if isinstance(option, type) and is_dataclass(option) and values[name] is not None:
                arguments[name] = rebuild(option, values[name])
    return kind(**arguments)
