"""Every command's flags. simple-parsing reads each field's help from the comment above it."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from simple_parsing import field as flag

from .errors import UserError

Preset = Literal["micro", "tiny", "mini", "small", "base", "large", "xl", "xxl", "tutorial", "dit"]
Precision = Literal["no", "bf16", "fp16"]


def check_range(flags: object, names: str, low: float, high: float = math.inf, *, above: bool = False) -> None:
    for name in names.split():
        given = getattr(flags, name)
        for value in given if isinstance(given, list) else [given]:
            if value is not None and not (math.isfinite(value) and low <= value <= high and (value > low or not above)):
                bounds = f"{'above' if above else 'at least'} {low}" + (f" and at most {high}" * math.isfinite(high))
                raise UserError(f"--{name} must be {bounds}, not {value}.")


@dataclass(kw_only=True)
class DataFlags:
    """How images are read."""

    # mnist, fashion_mnist, cifar10, or the id of a data set on the Hub.
    dataset_name: str | None = None
    # The column of a table that holds the images or their file names.
    image_column: str | None = None
    # The column that holds captions. Default: text, caption or prompt.
    caption_column: str | None = None
    # The column that holds classes; "label" also names class folders, and "none" ignores labels and captions.
    label_column: str | None = None
    # One number, or a height and a width. Default: the images' own size, up to 64 pixels (256 with --vae).
    resolution: list[int] = field(default_factory=list)
    # 1 for grey, 3 for colour. Default: 1 if every image is grey.
    channels: int | None = None
    # Crop images of another shape at the centre; with false, fit them whole on the background.
    center_crop: bool = True
    # The colour behind transparent pixels, as a name or #rrggbb.
    background: str = "white"
    # The share of unusable samples that is skipped rather than stopping the run.
    max_skipped: float = 0.05
    # Where decoded images are kept. Default: $MMDIT_CACHE, or ~/.cache/mmdit_diffusers.
    cache_dir: Path | None = None

    def __post_init__(self) -> None:
        check_range(self, "resolution", 1, 4096)
        check_range(self, "max_skipped", 0, 1)
        if len(self.resolution) > 2:
            raise UserError("--resolution takes one number, or a height and a width.")
        if self.channels not in (None, 1, 3):
            raise UserError(f"--channels must be 1 or 3, not {self.channels}.")
        if self.caption_column and self.label_column:
            raise UserError("A model follows captions or classes: give --caption_column or --label_column, not both.")

    @property
    def unconditional(self) -> bool:
        return self.label_column == "none"


@dataclass(kw_only=True)
class TrainFlags(DataFlags):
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

    # Push the pipeline at each checkpoint and at the end.
    push_to_hub: bool = False
    # The repo, as OWNER/NAME.
    hub_model_id: str | None = None
    # Allow a public repo. Without this, a new repo is private and a public one is refused.
    hub_public: bool = False
    # A token with write access. Default: that of `hf auth login` or $HF_TOKEN.
    hub_token: str | None = field(default=None, repr=False)
    # The licence that the model card states, as a Hub identifier such as mit.
    license: str = "unknown"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "max_train_minutes num_train_epochs learning_rate max_grad_norm", 0, above=True)
        check_range(self, "max_train_steps patch_size max_sequence_length upsample_from rank lora_alpha", 1)
        check_range(self, "train_batch_size gradient_accumulation_steps num_threads", 1)
        check_range(self, "checkpointing_steps checkpoints_total_limit validation_steps", 1)
        check_range(self, "condition_dropout", 0, 1)
        check_range(self, "seed", 0, 2**63)
        if not (self.max_train_minutes or self.max_train_steps or self.num_train_epochs):
            self.max_train_minutes = 10
        needs = [("rank", "pretrained_model_name_or_path"), ("lora_alpha", "rank")]
        for name, other in [*needs, ("push_to_hub", "hub_model_id"), ("hub_model_id", "push_to_hub")]:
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


@dataclass(kw_only=True)
class InspectFlags(DataFlags):
    """Show how a data set will be read, without training."""

    # The data. May be left out with --dataset_name.
    path: Path | None = flag(default=None, positional=True)
    # The same as PATH, as the trainer spells it.
    train_data_dir: Path | None = None
    # Where the contact sheet goes. Default: into the cache.
    output: Path | None = None
    # A new folder for every sample as training will see it, with a metadata.jsonl.
    export: Path | None = None


@dataclass(kw_only=True)
class PipelineFlags:
    # A pipeline's folder, or its id on the Hub.
    pipeline: str = flag(positional=True)
    # Default: a GPU if there is one.
    device: str | None = None
    # Default: bf16 where it is native, fp16 on older GPUs, otherwise none.
    mixed_precision: Precision | None = None
    # Images in one call of the model. Default: from their size.
    batch_size: int | None = None
    # Decides the noise.
    seed: int = 0

    def __post_init__(self) -> None:
        check_range(self, "batch_size", 1)
        check_range(self, "seed", 0, 2**63)


@dataclass(kw_only=True)
class SamplerFlags(PipelineFlags):
    # Default: the pipeline's own.
    num_inference_steps: int | None = flag(default=None, alias=["--steps"])
    # 1 is unguided. Default: the pipeline's own.
    guidance_scale: float | None = flag(default=None, alias=["--guidance"])


@dataclass(kw_only=True)
class SampleFlags(SamplerFlags):
    """Draw pictures."""

    # An image file for a grid, or a folder for single files.
    output: Path = Path("samples.png")
    # Class names or ids. Default: every class.
    class_labels: list[str] = field(default_factory=list)
    # Prompts, for a text model.
    prompt: list[str] = field(default_factory=list)
    # What guidance steers away from.
    negative_prompt: str | None = None
    # Pictures for each class or prompt. Default: 8, fewer when there are many classes.
    num_images_per_prompt: int | None = flag(default=None, alias=["--num_images"])
    # Default: the size the model was trained at.
    height: int | None = None
    # Default: the size the model was trained at.
    width: int | None = None
    # A picture to start from, or the small picture for an upsampler.
    image: Path | None = None
    # How much of --image is redrawn, up to 1. Default: 0.6, or 1 with a mask.
    strength: float | None = None
    # White marks the part of --image to redraw.
    mask_image: Path | None = None
    # An upsampler pipeline that enlarges the pictures.
    upsampler: str | None = None
    # A LoRA adapter to load first.
    lora: str | None = None
    # A .gif or .webp file that shows the denoising.
    animation: Path | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "num_images_per_prompt", 1)


@dataclass(kw_only=True)
class EvaluateFlags(SamplerFlags, DataFlags):
    """Measure a pipeline against real images."""

    # The real images, in any supported layout.
    data: Path | None = None
    # inception (standard FID), dinov2, pixels, timm/NAME, or a transformers image model's id or folder.
    features: str = "dinov2"
    # The side that images are resized to for those features. Default: the extractor's own.
    feature_size: int | None = None
    # A local copy of the standard Inception weights.
    inception_weights: Path | None = None
    # The CLIP model that scores captions, or "none".
    clip_model: str = "openai/clip-vit-base-patch16"
    # Images to generate, and the most real ones to compare them with.
    num_samples: int = 2000
    # The folder for the results. Default: the pipeline's own.
    output_dir: Path | None = None

    def __post_init__(self) -> None:
        SamplerFlags.__post_init__(self)
        DataFlags.__post_init__(self)
        check_range(self, "num_samples", 16, 100_000)
        check_range(self, "feature_size", 1, 1024)
        if not (self.data or self.dataset_name):
            raise UserError("Name the real images with --data or --dataset_name.")


@dataclass(kw_only=True)
class ClassifyFlags(PipelineFlags, DataFlags):
    """Recognise images by the class that denoises them best."""

    # Image files.
    images: list[Path] = flag(default_factory=list, positional=True)
    # Labelled data instead: prints the accuracy on its test split, or on all of it if it has none.
    data: Path | None = None
    # The most images to take from --data.
    num_samples: int = 1000
    # Noisy copies of each image; more is slower and surer.
    trials: int = 16

    def __post_init__(self) -> None:
        PipelineFlags.__post_init__(self)
        DataFlags.__post_init__(self)
        check_range(self, "num_samples trials", 1)
        if bool(self.images) == bool(self.data or self.dataset_name):
            raise UserError("Give either image files, or labelled data with --data.")


@dataclass(kw_only=True)
class ConvertFlags:
    """Turn other weights into a pipeline."""

    # A state dict of the article's script, or a diffusers SD3 transformer or pipeline (a folder or Hub id).
    source: str = flag(positional=True)
    # A new folder for the pipeline.
    output_dir: Path = flag(required=True)
    # The article's state dict does not record its heads.
    num_heads: int = 4

    def __post_init__(self) -> None:
        check_range(self, "num_heads", 1)


@dataclass(kw_only=True)
class PushFlags:
    """Upload a saved pipeline to the Hub."""

    # The pipeline's folder.
    folder: Path = flag(positional=True)
    # The repo, as OWNER/NAME.
    hub_model_id: str = flag(positional=True)
    # Allow a public repo. Without this, a new repo is private and a public one is refused.
    hub_public: bool = False
    # A token with write access. Default: that of `hf auth login` or $HF_TOKEN.
    hub_token: str | None = field(default=None, repr=False)
