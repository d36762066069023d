"""What a run starts from: its data and its pretrained models, each of which constrains the other."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from diffusers import ModelMixin

from .architecture import read_architecture
from .config.data import DataConfig
from .config.training import ModelConfig, TrainConfig
from .data.cache import Dataset
from .data.formats import AS_IN_0_2, Formats
from .data.load import DataSource, load, load_split
from .errors import UserError
from .pipeline import MMDiTPipeline
from .pipeline_mmdit import Attributes, vae_channels, vae_factor
from .pretrained import load_text_encoder, load_vae
from .storage import Json

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

AUTOENCODER_FACTOR = 4  # how much smaller a side the latents of --objective vae are
DEFAULT_TEXT_ENCODER = "google/flan-t5-base"
PIXEL_SIDE = 64  # without --resolution, images are at most about this large
LATENT_SIDE = 256  # and with a VAE, this large
SD3_ADAPTER_SIDE = 512  # as in diffusers' DreamBooth example: a quarter of the work, and the base keeps its 1,024


@dataclass(frozen=True)
class Inputs:
    data: Dataset
    held_out: Dataset | None = None  # the data's own test or validation split, if the run validates
    base: MMDiTPipeline | None = None
    vae: ModelMixin | None = None
    text_encoder: "PreTrainedModel | None" = None
    tokenizer: "PreTrainedTokenizerBase | None" = None
    text_encoder_source: str | None = None  # unless it came with the base
    max_sequence_length: int = 77
    architecture: dict[str, Json] = field(default_factory=dict)  # the keys of --model_config

    @property
    def is_sd3(self) -> bool:
        return self.base is not None and self.base.is_sd3

    @property
    def model_size(self) -> list[int]:
        """The height and width that the transformer sees."""
        return [side // vae_factor(self.vae) for side in self.data.shape[1:3]]


def load_inputs(config: TrainConfig, source: DataSource | None, began_in_0_2: bool = False) -> Inputs:
    asked = config.model
    architecture = read_architecture(asked.model_config) if asked.model_config else {}
    check_not_given_twice(asked, architecture)
    base = None
    vae = None
    if asked.base:
        base = MMDiTPipeline.from_pretrained(asked.base, dtype="auto")
        vae = base.vae
    elif asked.vae:
        vae = load_vae(asked.vae)

    multiple = AUTOENCODER_FACTOR if asked.objective == "vae" else vae_factor(vae)
    if base and base.is_sd3:  # diffusers' model does not pad to whole patches
        multiple *= base.transformer.config.patch_size
    reading = fitted_to_models(config.data, asked, base, vae, multiple)
    if reading.aspect_buckets:
        check_any_shape(asked, base)
    formats = replace(Formats.of_pipeline(base) if base else Formats(), keeps_pixels=vae is None)
    limit = LATENT_SIDE if vae else PIXEL_SIDE
    data = load(source, reading, limit, multiple, AS_IN_0_2 if began_in_0_2 else formats)
    held_out = load_held_out(source, reading, data, multiple) if config.output.validation_steps else None
    inputs = Inputs(data, held_out, base, vae, max_sequence_length=asked.max_sequence_length, architecture=architecture)

    if data.is_paired and (asked.upsample_from or asked.objective == "vae"):
        raise UserError("--conditioning_image_column cannot be combined with --upsample_from or --objective vae.")
    if base:
        check_base(asked, base, data)
        if not began_in_0_2:  # which passed over the flag
            check_sequence_length(asked, base)
        return replace(inputs, text_encoder=base.text_encoder, tokenizer=base.tokenizer)
    if asked.text_encoder and not data.captions:
        raise UserError(f"--text_encoder needs captions, but the data is {data.summary()}.")
    if data.captions and asked.objective != "vae":
        return with_text_encoder(inputs, asked.text_encoder or DEFAULT_TEXT_ENCODER)
    return inputs


def check_not_given_twice(asked: ModelConfig, architecture: dict[str, Json]) -> None:
    for name in ("patch_size", "dual_stream"):
        flag = getattr(asked, name)
        if flag != getattr(ModelConfig, name) and architecture.get(name, flag) != flag:
            raise UserError(f"--{name} is {flag}, but --model_config sets it to {architecture[name]}; leave one out.")


def check_any_shape(asked: ModelConfig, base: MMDiTPipeline | None) -> None:
    config = base.transformer.config if base else {}
    if asked.upsample_from or config.get("upsample_from"):
        raise UserError("An upsampler has one shape; leave --aspect_buckets out.")
    if asked.preset in ("tutorial", "dit") or (config.get("position_table_size") and not (base and base.is_sd3)):
        raise UserError("This model's positions are learned for one shape; leave --aspect_buckets out.")


def fitted_to_models(
    reading: DataConfig, asked: ModelConfig, base: MMDiTPipeline | None, vae: ModelMixin | None, multiple: int
) -> DataConfig:
    """How the data must be read for the pretrained models to take it."""
    channels = reading.channels
    own_size: list[int] = []
    if base:
        channels, *own_size = base.image_shape
        if base.is_sd3 and asked.rank:
            own_size = [min(side, SD3_ADAPTER_SIDE) for side in own_size]
    elif vae:
        channels = vae_channels(vae)
        if vae.config.get("_training"):  # one of ours, which suits the size that it learnt
            own_size = list(vae.config.sample_size)
    if reading.channels not in (None, channels):
        raise UserError(
            f"The pretrained model takes {channels} channels, not {reading.channels}; leave --channels out."
        )
    resolution = reading.resolution or own_size
    if any(side % multiple for side in resolution):
        raise UserError(f"--resolution must be a multiple of {multiple} for this model, not {resolution}.")
    return replace(reading, channels=channels, resolution=resolution)


def load_held_out(source: DataSource | None, reading: DataConfig, training: Dataset, multiple: int) -> Dataset | None:
    like_training = replace(reading, resolution=training.shape[1:3], channels=training.shape[3])
    held_out = load_split(source, like_training, held_out=True, multiple=multiple, formats=Formats.of_data(training))
    if held_out is not None and len(held_out) >= 2:
        return held_out
    if training.stream:
        raise UserError("Nothing can be held out of a stream; add a test split, or leave --validation_steps out.")
    return None


def with_text_encoder(inputs: Inputs, source: str) -> Inputs:
    encoder, tokenizer = load_text_encoder(source)
    longest = getattr(encoder.config, "max_position_embeddings", inputs.max_sequence_length)
    return replace(
        inputs,
        text_encoder=encoder,
        tokenizer=tokenizer,
        text_encoder_source=source,
        max_sequence_length=min(longest, inputs.max_sequence_length),
    )


def check_base(asked: ModelConfig, base: MMDiTPipeline, data: Dataset) -> None:
    config = base.transformer.config
    if config.jump_embedding:
        raise UserError(f"{asked.base} is already distilled; start from its teacher.")
    if asked.distill_from and (config.prediction_type != "flow_prediction" or config.upsample_from):
        raise UserError("--distill_from takes a flow model that is not an upsampler.")
    if asked.objective == "ddpm" and config.prediction_type != "epsilon":
        raise UserError(f"{asked.base} is a flow model, and fine-tuning keeps that; leave --objective out.")
    if config.text_dim and base.text_encoder is None:
        raise UserError(f"{asked.base} has no text encoders; name the whole SD3 pipeline, not its transformer alone.")
    if config.text_dim and not data.captions:
        remedy = "give captions, or one for all pictures with --instance_prompt"
        raise UserError(f"{asked.base} follows captions, but the data is {data.summary()}; {remedy}.")
    if base.class_names and not data.class_names:
        raise UserError(f"{asked.base} follows classes, but the data is {data.summary()}.")
    check_further_conditions(asked, base, data)
    unknown = sorted(set(data.class_names or []) - set(base.class_names))
    if asked.distill_from and base.class_names and unknown:
        raise UserError(f"The teacher does not know the classes {unknown[:5]}; fine-tune it on them first.")


def check_sequence_length(asked: ModelConfig, base: MMDiTPipeline) -> None:
    own = base.config.max_sequence_length
    if base.text_encoder and asked.max_sequence_length not in (ModelConfig.max_sequence_length, own):
        raise UserError(f"{asked.base} reads {own} tokens, and training keeps that; leave --max_sequence_length out.")


def check_further_conditions(asked: ModelConfig, base: MMDiTPipeline, data: Dataset) -> None:
    """A base has layers for its own attributes and control picture, and for no others."""
    kinds = {attribute.name: attribute.kind for attribute in base.attributes}
    if kinds != data.attribute_kinds:
        raise UserError(
            f"{asked.base} has the attributes {kinds}, and --attribute_columns gives {data.attribute_kinds}."
        )
    encoder = Attributes(base.transformer.config.attributes or [])
    for row in data.attributes if kinds else []:
        encoder.features(row)  # which names any category or tag that the base lacks
    follows_picture = bool(base.transformer.config.control)
    if follows_picture and (data.control is None or data.control.shape[3] != base.control_channels):
        channels = base.control_channels
        raise UserError(f"{asked.base} follows pictures of {channels} channels; give --conditioning_image_column.")
    if data.is_paired and not follows_picture:
        raise UserError(f"{asked.base} was not trained on pairs; leave out --conditioning_image_column, or the base.")
