"""What a run was asked to do, in sections. The flags stay flat.

simple-parsing takes each field's help from the comment above it.
"""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Literal, Self, get_type_hints

from ..errors import UserError
from .checks import check_range
from .conversion import convert
from .data import DataConfig
from .hub import HubConfig

Preset = Literal["micro", "tiny", "mini", "small", "base", "large", "xl", "xxl", "tutorial", "dit"]
Precision = Literal["no", "bf16", "fp16"]

DEFAULT_MINUTES = 10
ARCHITECTURE_FLAGS = ("preset", "model_config", "dual_stream", "patch_size", "text_encoder", "vae", "upsample_from")


@dataclass(kw_only=True)
class Section:
    def __post_init__(self) -> None:
        for name, annotation in get_type_hints(type(self)).items():
            setattr(self, name, convert(name, getattr(self, name), annotation))


@dataclass(kw_only=True)
class TrainingDataConfig(DataConfig):
    """The images, and how they are read."""

    # Your images, in any supported layout. Default: the bundled digits.
    train_data_dir: Path | None = None


@dataclass(kw_only=True)
class BudgetConfig(Section):
    """How long to train. Whichever runs out first ends the run."""

    # Wall clock for the whole run, start-up included. Default: 10 when no other budget is given.
    max_train_minutes: float | None = None
    # A budget in optimizer steps.
    max_train_steps: int | None = None
    # A budget in passes over the data.
    num_train_epochs: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "max_train_minutes num_train_epochs", 0, above=True)
        check_range(self, "max_train_steps", 1)

    @property
    def minutes(self) -> float | None:
        if self.max_train_minutes or self.max_train_steps or self.num_train_epochs:
            return self.max_train_minutes
        return DEFAULT_MINUTES


@dataclass(kw_only=True)
class ModelConfig(Section):
    """What is trained."""

    # What is learnt: rectified flow, DDPM noise prediction, or an autoencoder.
    objective: Literal["flow", "ddpm", "vae"] = "flow"
    # The model's size, or the article's MMDiT (tutorial) or DiT (dit). Default: from the budget.
    preset: Preset | None = None
    # A JSON or YAML file of the transformer's config keys, which win over the preset's.
    model_config: Path | None = None
    # With false, leave out the condition stream, which makes any preset a DiT.
    dual_stream: bool = True
    # The side of a patch. Default: from the resolution and the budget.
    patch_size: int | None = None
    # A T5, CLIP, SigLIP or decoder language model, for captioned data. Default: google/flan-t5-base.
    text_encoder: str | None = None
    # Captions are cut to this many tokens.
    max_sequence_length: int = 77
    # A diffusers autoencoder, in whose latents the model trains.
    vae: str | None = None
    # Train an upsampler of images that are this many pixels high.
    upsample_from: int | None = None
    # A trained flow pipeline to turn into one that needs 1 to 4 model calls.
    distill_from: str | None = None
    # A pipeline to fine-tune.
    pretrained_model_name_or_path: str | None = None
    # Fine-tune a LoRA adapter of this rank rather than all weights.
    rank: int | None = None
    # The adapter's scale is this divided by the rank. Default: the rank.
    lora_alpha: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "patch_size max_sequence_length upsample_from rank lora_alpha", 1)
        if self.rank and not self.pretrained_model_name_or_path:
            raise UserError("--rank needs --pretrained_model_name_or_path.")
        if self.lora_alpha and not self.rank:
            raise UserError("--lora_alpha needs --rank.")
        if self.pretrained_model_name_or_path:
            self.refuse_beside("a base model", *ARCHITECTURE_FLAGS, "distill_from")
        if self.distill_from:
            self.refuse_beside("--distill_from", *ARCHITECTURE_FLAGS, "objective")
        if self.objective == "vae":
            self.refuse_beside("--objective vae", *ARCHITECTURE_FLAGS, "pretrained_model_name_or_path")
        if self.upsample_from:
            self.refuse_beside("--upsample_from", "vae")

    def refuse_beside(self, what: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(ModelConfig, name):
                raise UserError(f"--{name} cannot be combined with {what}; leave one of them out.")

    @property
    def base(self) -> str | None:
        """The pipeline that the run starts from."""
        return self.pretrained_model_name_or_path or self.distill_from


@dataclass(kw_only=True)
class OptimizationConfig(Section):
    """How it is trained."""

    # Images for each process and accumulation step. Default: from the device and the budget.
    train_batch_size: int | None = None
    # Batches whose gradients make one optimizer step.
    gradient_accumulation_steps: int = 1
    # The peak rate. Default: from the model's size and the budget.
    learning_rate: float | None = None
    # How the rate falls after the warm-up. Default: it holds at first, then falls linearly to zero.
    lr_scheduler: Literal["linear", "cosine", "constant", "constant_with_warmup"] | None = None
    # Steps over which the rate rises. Default: a hundredth of the run.
    lr_warmup_steps: int | None = None
    # muon (with AdamW for all but the matrices) or adamw. Default: muon.
    optimizer: str | None = None
    # Decoupled, as in AdamW. Default: 0.1.
    weight_decay: float | None = None
    # AdamW's memory of the gradient. Default: 0.9.
    adam_beta1: float | None = None
    # AdamW's memory of its square. Default: 0.95.
    adam_beta2: float | None = None
    # Of the average of the weights, which is what gets saved; 0 saves the last weights. Default: it grows with the run.
    ema_decay: float | None = None
    # How a flow's noise levels are drawn. Default: logit_normal.
    weighting_scheme: Literal["logit_normal", "uniform"] | None = None
    # The mean of their logits; higher is noisier. Default: from the resolution.
    logit_mean: float | None = None
    # The spread of their logits. Default: 1, or 0.75 for a small model of colour pictures.
    logit_std: float | None = None
    # Gradients are clipped to this norm.
    max_grad_norm: float = 1.0
    # The share of samples that lose their class or caption, so that guidance works.
    condition_dropout: float = 0.1
    # Mirror half of the images.
    random_flip: bool = False
    # How often an image is zoomed, turned, shifted and tinted, from 0 to 1. The model is told, so that samples are
    # not. Default: from the number of passes over the data.
    augment: float | None = None
    # Decides the initial weights, the data order and the noise.
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "learning_rate max_grad_norm logit_std", 0, above=True)
        check_range(self, "lr_warmup_steps weight_decay", 0)
        check_range(self, "adam_beta1 adam_beta2 ema_decay", 0, 1 - 1e-7)
        check_range(self, "logit_mean", -10, 10)
        check_range(self, "train_batch_size gradient_accumulation_steps", 1)
        check_range(self, "condition_dropout augment", 0, 1)
        check_range(self, "seed", 0, 2**63)
        if self.optimizer is not None:
            self.optimizer = self.optimizer.lower()  # diffusers spells it AdamW
        if self.optimizer not in (None, "muon", "adamw"):
            raise UserError(f"--optimizer must be muon or adamw, not {self.optimizer!r}.")
        if self.lr_scheduler == "constant" and self.lr_warmup_steps:
            raise UserError("--lr_scheduler constant has no warm-up; use constant_with_warmup.")
        if self.weighting_scheme == "uniform" and (self.logit_mean is not None or self.logit_std):
            raise UserError("--logit_mean and --logit_std do not apply to --weighting_scheme uniform.")

    @property
    def sets_noise_levels(self) -> bool:
        return any(value is not None for value in (self.weighting_scheme, self.logit_mean, self.logit_std))


@dataclass(kw_only=True)
class DeviceConfig(Section):
    """How the hardware is used. A run may resume with other values."""

    # Default: bf16 where it is native, fp16 on older GPUs, otherwise none.
    mixed_precision: Precision | None = None
    # Recompute activations to save memory. Default: on from --preset xl.
    gradient_checkpointing: bool | None = None
    # Use torch.compile. Default: on a CUDA device, for runs long enough to repay it, if it passes a trial.
    compile: bool | None = None
    # Replay each step as CUDA graphs. Default: on CUDA devices, below --preset xl, if they pass a trial.
    cuda_graph: bool | None = None
    # Share the weights and the optimizer's state out among the processes. Default: when they would not fit one device.
    shard: bool | None = None
    # CPU threads for each process. Default: the machine's cores, shared among its processes.
    num_threads: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "num_threads", 1)


@dataclass(kw_only=True)
class OutputConfig(Section):
    """What the run saves and shows."""

    # The run's folder, which ends as the loadable pipeline.
    output_dir: Path = Path("runs/mmdit")
    # Steps between checkpoints. Default: about every minute, less often when saving is slow.
    checkpointing_steps: int | None = None
    # Checkpoints to keep.
    checkpoints_total_limit: int = 2
    # "latest" (as happens anyway), or a checkpoint's folder.
    resume_from_checkpoint: str = "latest"
    # Draw a grid of samples at each checkpoint.
    previews: bool = True
    # The prompts of previews; the first also goes into the card. Default: captions from the data, which do not.
    validation_prompts: list[str] = field(default_factory=list)
    # Steps between measurements of held-out loss and Frechet distance.
    validation_steps: int | None = None
    # The features of that distance, as for `mmdit evaluate`.
    validation_features: str = "pixels"
    # accelerate's trackers, such as tensorboard or wandb.
    report_to: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "checkpointing_steps checkpoints_total_limit validation_steps", 1)


@dataclass(kw_only=True)
class TrainConfig:
    """Train a model, or carry on the run that --output_dir holds."""

    # A YAML file of flags; those on the command line win.
    config: Path | None = None

    data: TrainingDataConfig = field(default_factory=TrainingDataConfig)
    budget: BudgetConfig = field(default_factory=BudgetConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimization: OptimizationConfig = field(default_factory=OptimizationConfig)
    device: DeviceConfig = field(default_factory=DeviceConfig)
    output: OutputConfig = field(default_factory=OutputConfig)
    hub: HubConfig = field(default_factory=HubConfig)

    def __post_init__(self) -> None:
        draws_by_itself = not (self.model.objective == "vae" or self.model.distill_from or self.model.upsample_from)
        if self.optimization.augment and not draws_by_itself:
            raise UserError("--augment does not apply to an autoencoder, an upsampler or distillation; leave it out.")
        if self.optimization.sets_noise_levels and (self.model.objective != "flow" or self.model.distill_from):
            raise UserError("--weighting_scheme, --logit_mean and --logit_std apply only to training a flow.")

    @classmethod
    def sections(cls) -> dict[str, type]:
        return {name: kind for name, kind in get_type_hints(cls).items() if is_dataclass(kind)}  # type: ignore[misc]

    @classmethod
    def flag_names(cls) -> list[str]:
        return [flag.name for section in cls.sections().values() for flag in fields(section)]

    @classmethod
    def from_flags(cls, flags: Mapping[str, object]) -> Self:
        """From flat names, as `train` takes them."""
        known = cls.flag_names()
        for name in flags:
            if name not in known:
                similar = difflib.get_close_matches(name, known, 1)
                remedy = f"did you mean `{similar[0]}`?" if similar else "`mmdit train --help` lists them."
                raise UserError(f"There is no flag `{name}`; {remedy}")
        sections = {}
        for section_name, section in cls.sections().items():
            annotations = get_type_hints(section)
            given = {name: convert(name, flags[name], annotations[name]) for name in flags if name in annotations}
            sections[section_name] = section(**given)
        return cls(**sections)
