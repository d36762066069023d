"""The settings of a run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..errors import UserError
from .checks import check_range
from .data import DataConfig
from .hub import HubConfig

Preset = Literal["micro", "tiny", "mini", "small", "base", "large", "xl", "xxl", "tutorial", "dit"]
Precision = Literal["no", "bf16", "fp16"]


@dataclass(kw_only=True)
class TrainFlags(HubConfig, DataConfig):
    """Train a model, or carry on the run that --output_dir holds."""

    # Your images, in any supported layout. Default: the bundled digits.
    train_data_dir: Path | None = None
    # The run's folder, which ends as the loadable pipeline.
    output_dir: Path = Path("runs/mmdit")
    # A YAML file of flags; those on the command line win.
    config: Path | None = None

    # Wall clock for the whole run, start-up included. Default: 10 when no other budget is given.
    max_train_minutes: float | None = None
    # A budget in optimizer steps.
    max_train_steps: int | None = None
    # A budget in passes over the data.
    num_train_epochs: float | None = None

    # What is learnt: rectified flow, DDPM noise prediction, or an autoencoder.
    objective: Literal["flow", "ddpm", "vae"] = "flow"
    # The model's size, or the article's MMDiT (tutorial) or DiT (dit). Default: from the budget.
    preset: Preset | None = None
    # With false, leave out the condition stream, which makes any preset a DiT.
    dual_stream: bool = True
    # The side of a patch. Default: from the resolution and the budget.
    patch_size: int | None = None
    # A T5 or CLIP text model, for captioned data. Default: google/flan-t5-base.
    text_encoder: str | None = None
    # Captions are cut to this many tokens.
    max_sequence_length: int = 77
    # A diffusers AutoencoderKL, in whose latents the model trains.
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

    # Images for each process and accumulation step. Default: from the device and the budget.
    train_batch_size: int | None = None
    # Batches whose gradients make one optimizer step.
    gradient_accumulation_steps: int = 1
    # The peak rate. Default: from the model's size and the budget.
    learning_rate: float | None = None
    # Gradients are clipped to this norm.
    max_grad_norm: float = 1.0
    # The share of samples that lose their class or caption, so that guidance works.
    condition_dropout: float = 0.1
    # Mirror half of the images.
    random_flip: bool = False
    # Decides the initial weights, the data order and the noise.
    seed: int = 0

    # Default: bf16 where it is native, fp16 on older GPUs, otherwise none.
    mixed_precision: Precision | None = None
    # Recompute activations to save memory. Default: on from --preset xl.
    gradient_checkpointing: bool | None = None
    # Use torch.compile. Default: on a CUDA device, for runs long enough to repay it.
    compile: bool | None = None
    # Replay the whole step as a CUDA graph. Default: on one CUDA device without accumulation.
    cuda_graph: bool | None = None
    # CPU threads for each process. Default: the machine's cores, shared among its processes.
    num_threads: int | None = None

    # Steps between checkpoints. Default: about every minute, less often when saving is slow.
    checkpointing_steps: int | None = None
    # Checkpoints to keep.
    checkpoints_total_limit: int = 2
    # "latest" (as happens anyway), or a checkpoint's folder.
    resume_from_checkpoint: str = "latest"
    # Draw a grid of samples at each checkpoint.
    previews: bool = True
    # The prompts of previews. Default: captions from the data.
    validation_prompts: list[str] = field(default_factory=list)
    # Steps between measurements of held-out loss and Frechet distance.
    validation_steps: int | None = None
    # The features of that distance, as for `mmdit evaluate`.
    validation_features: str = "pixels"
    # accelerate's trackers, such as tensorboard or wandb.
    report_to: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        DataConfig.__post_init__(self)
        HubConfig.__post_init__(self)
        check_range(self, "max_train_minutes num_train_epochs learning_rate max_grad_norm", 0, above=True)
        check_range(self, "max_train_steps patch_size max_sequence_length upsample_from rank lora_alpha", 1)
        check_range(self, "train_batch_size gradient_accumulation_steps num_threads", 1)
        check_range(self, "checkpointing_steps checkpoints_total_limit validation_steps", 1)
        check_range(self, "condition_dropout", 0, 1)
        check_range(self, "seed", 0, 2**63)
        if not (self.max_train_minutes or self.max_train_steps or self.num_train_epochs):
            self.max_train_minutes = 10
        needs = [("rank", "pretrained_model_name_or_path"), ("lora_alpha", "rank")]
        for name, other in needs:
            if getattr(self, name) and not getattr(self, other):
                raise UserError(f"--{name} needs --{other}.")
        shape = "preset dual_stream patch_size text_encoder vae upsample_from"
        self.refuse_beside(self.pretrained_model_name_or_path, "a base model", f"{shape} distill_from")
        self.refuse_beside(self.distill_from, "--distill_from", f"{shape} objective")
        self.refuse_beside(self.objective == "vae", "--objective vae", f"{shape} pretrained_model_name_or_path")
        self.refuse_beside(self.upsample_from, "--upsample_from", "vae")

    def refuse_beside(self, present: object, what: str, names: str) -> None:
        for name in names.split() if present else []:
            if getattr(self, name) != getattr(TrainFlags, name):
                raise UserError(f"--{name} cannot be combined with {what}; leave one of them out.")

    @property
    def base(self) -> str | None:
        return self.pretrained_model_name_or_path or self.distill_from
