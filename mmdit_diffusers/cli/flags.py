"""The flags of every command but `train`. simple-parsing reads each field's help from the comment above it."""

from dataclasses import dataclass, field
from pathlib import Path

from simple_parsing import field as flag

from ..config.checks import check_range
from ..config.data import DataConfig
from ..config.hub import check_license
from ..config.training import Precision
from ..errors import UserError


@dataclass(kw_only=True)
class InspectFlags(DataConfig):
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
class DrawingFlags(SamplerFlags):
    # An upsampler pipeline that enlarges the pictures.
    upsampler: str | None = None
    # A LoRA adapter to load first.
    lora: str | None = None
    # The strength of --lora: 0 is none of it. Default: 1.
    lora_scale: float | None = None
    # Load --lora even if it was trained on other weights.
    allow_other_base: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "lora_scale", -10, 10)
        if self.lora_scale is not None and not self.lora:
            raise UserError("--lora_scale needs an adapter, given as --lora.")


@dataclass(kw_only=True)
class SampleFlags(DrawingFlags):
    """Draw pictures."""

    # An image file for a grid, a folder for single files with a metadata.jsonl, or an .npz for one array.
    output: Path = Path("samples.png")
    # Class names or ids. Default: every class.
    class_labels: list[str] = field(default_factory=list)
    # Prompts, for a text model.
    prompt: list[str] = field(default_factory=list)
    # What guidance steers away from.
    negative_prompt: str | None = None
    # NAME=VALUE, with commas between tags. Give a name several times to draw each of its values.
    attributes: list[str] = field(default_factory=list)
    # The pictures that a paired model follows, as files or folders.
    control_image: list[Path] = field(default_factory=list)
    # Pictures for each class, prompt or other condition. Default: 8, fewer when there are many.
    num_images_per_prompt: int | None = flag(default=None, alias=["--num_images"])
    # Draw just the pictures with this noise: SEED:NUMBER, where a seed's pictures are numbered from 0.
    noise: list[str] = field(default_factory=list)
    # Draw variations of the picture of --noise, at this distance: 0.1 is near, and 1 is unrelated.
    variation: float | None = None
    # Go from each picture to the next in this many frames.
    morph: int | None = None
    # Default: the size the model was trained at.
    height: int | None = None
    # Default: the size the model was trained at.
    width: int | None = None
    # A picture to start from, or the small picture for an upsampler.
    image: Path | None = None
    # How much of --image is redrawn, up to 1. Default: 0.6, or 1 with a mask.
    strength: float | None = None
    # The part of --image to redraw: white on black, painted on a clear layer, or erased.
    mask_image: Path | None = None
    # A .gif or .webp file that shows the denoising, or the morph.
    animation: Path | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "num_images_per_prompt", 1, 10**7)
        check_range(self, "variation", 0, 1, above=True)
        check_range(self, "morph", 2, 10_000)
        if self.prompt and self.class_labels:
            raise UserError("Give --prompt or --class_labels, not both.")
        if self.variation and self.morph:
            raise UserError("Give --variation or --morph, not both.")
        if self.noise and not self.variation and self.num_images_per_prompt not in (None, 1):
            raise UserError("Each --noise is one picture; leave out --num_images, or add --variation.")


@dataclass(kw_only=True)
class DemoFlags(DrawingFlags):
    """Draw with a pipeline, or watch a run, in a browser."""

    # Default: the first free one from 7860.
    port: int | None = None
    # The address to listen on. With 0.0.0.0, anyone on the network can use the page.
    host: str = "127.0.0.1"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "port", 1, 65535)
        if not self.host:
            raise UserError("--host is empty; give an address, or leave the flag out.")


@dataclass(kw_only=True)
class EvaluateFlags(SamplerFlags, DataConfig):
    """Measure a pipeline against real images."""

    # The real images, in any supported layout.
    data: Path | None = None
    # Follow the protocol of published results: Inception features, 50,000 samples, and all the real images.
    standard: bool = False
    # An npz with the mu and sigma of the real images, for the Frechet distance. With it, --data may be left out.
    reference: Path | None = None
    # inception (standard FID), dinov2, pixels, timm/NAME, or a transformers image model's id or folder.
    # Default: dinov2 at a size that suits the pictures, or inception with --standard or --reference.
    features: str | None = None
    # The side that images are resized to for those features. Default: the extractor's own.
    feature_size: int | None = None
    # A local copy of the standard Inception weights.
    inception_weights: Path | None = None
    # The CLIP or SigLIP model that scores captions, or "none".
    clip_model: str = "openai/clip-vit-base-patch16"
    # Images to generate, and the most real ones to compare them with. Default: 2,000, or 50,000 with --standard.
    num_samples: int | None = None
    # A new .npz for the samples, as other evaluators read them.
    save_samples: Path | None = None
    # A new .npz for the real images' statistics, to give as --reference later.
    save_reference: Path | None = None
    # The folder for the results. Default: the pipeline's own.
    output_dir: Path | None = None

    def __post_init__(self) -> None:
        SamplerFlags.__post_init__(self)
        DataConfig.__post_init__(self)
        check_range(self, "num_samples", 16, 100_000)
        check_range(self, "feature_size", 1, 1024)
        if not (self.data or self.dataset_name or self.reference):
            raise UserError("Name the real images with --data or --dataset_name, or their statistics with --reference.")
        if self.reference and self.save_reference:
            raise UserError("Give --reference or --save_reference, not both.")
        if self.save_samples and self.save_samples == self.save_reference:
            raise UserError(f"--save_samples and --save_reference are both {self.save_samples}; name two files.")

    @property
    def sample_count(self) -> int:
        return self.num_samples or (50_000 if self.standard else 2000)


@dataclass(kw_only=True)
class ClassifyFlags(PipelineFlags, DataConfig):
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
        DataConfig.__post_init__(self)
        check_range(self, "num_samples", 1)
        check_range(self, "trials", 1, 1000)
        if bool(self.images) == bool(self.data or self.dataset_name):
            raise UserError("Give either image files, or labelled data with --data.")


@dataclass(kw_only=True)
class ConvertFlags:
    """Turn other weights into a pipeline."""

    # An SD3 pipeline or transformer (a folder, a Hub id or a .safetensors file), or a state dict of the article's.
    source: str = flag(positional=True)
    # A new folder for the pipeline.
    output_dir: Path = flag(required=True)
    # The article's state dict does not record its heads.
    num_heads: int = 4
    # With false, leave out SD3's T5 encoder, which is two thirds of its size.
    t5: bool = True

    def __post_init__(self) -> None:
        check_range(self, "num_heads", 1)


@dataclass(kw_only=True)
class ExportFlags:
    """Write a fine-tuned SD3 model or LoRA in diffusers' own format."""

    # A run's folder, a checkpoint, or an id on the Hub.
    source: str = flag(positional=True)
    # A new folder for the result.
    output_dir: Path = flag(required=True)


@dataclass(kw_only=True)
class PushFlags:
    """Upload a saved pipeline to the Hub."""

    # The pipeline's folder.
    folder: Path = flag(positional=True)
    # The repo, as OWNER/NAME.
    hub_model_id: str = flag(positional=True)
    # Allow a public repo. Without this, a new repo is private and a public one is refused.
    hub_public: bool = False
    # Allow a model that copies its training images to become public.
    allow_copies: bool = False
    # Change the licence first, in the folder too, to a Hub identifier such as mit.
    license: str | None = None
    # A token with write access. Default: that of `hf auth login` or $HF_TOKEN.
    hub_token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.license is not None:
            check_license(self.license)
