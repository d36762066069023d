"""The pretrained parts of a run, and its data, each of which constrains the other."""

import contextlib
import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard

from ..config.training import TrainFlags
from ..data.cache import Dataset
from ..data.encoded import digest_model
from ..data.load import load, load_split
from ..errors import UserError
from ..hub.card import CARD
from ..pipeline import MMDiTPipeline
from ..pipeline_mmdit import vae_factor
from ..pretrained import hub_id, load_text_encoder, load_vae

AUTOENCODER_MULTIPLE = 4  # how much smaller a side the latents of --objective vae are
DEFAULT_TEXT_ENCODER = "google/flan-t5-base"
SETTINGS = """objective preset dual_stream patch_size max_sequence_length upsample_from rank lora_alpha learning_rate
max_grad_norm condition_dropout random_flip seed"""


def licence_of(source: str) -> str:
    with contextlib.suppress(Exception):  # the card is optional, and may be anything
        local = Path(source, CARD)
        return str(ModelCard.load(local if local.exists() or not hub_id(source) else source).data.license or "unknown")
    return "unknown"


@dataclass
class Parts:
    flags: TrainFlags
    data: Dataset
    base: Any = None
    vae: Any = None
    text_encoder: Any = None
    tokenizer: Any = None

    @classmethod
    def load(cls, flags: TrainFlags) -> "Parts":
        base = MMDiTPipeline.from_pretrained(flags.base) if flags.base else None
        vae = base.vae if base else load_vae(flags.vae) if flags.vae else None
        channels = base.image_shape[0] if base else vae.config.in_channels if vae else flags.channels
        if channels != (flags.channels or channels) or channels not in (None, 1, 3):
            raise UserError(f"The pretrained model takes {channels} channels, which --channels cannot give it.")
        resolution = flags.resolution or (list(base.image_shape[1:]) if base else [])
        if vae and not resolution and vae.config.get("_training"):  # one of ours, which suits the size it learnt
            resolution = list(vae.config.sample_size)
        multiple = AUTOENCODER_MULTIPLE if flags.objective == "vae" else vae_factor(vae)
        if any(side % multiple for side in resolution):
            raise UserError(f"--resolution must be a multiple of {multiple} for this autoencoder, not {resolution}.")
        flags = replace(flags, channels=channels, resolution=resolution)
        data = load(flags.train_data_dir, flags, limit=256 if vae else 64, multiple=multiple)

        if base:
            check_base(flags, base, data)
            return cls(flags, data, base, vae, base.text_encoder, base.tokenizer)
        if flags.text_encoder and not data.captions:
            raise UserError(f"--text_encoder needs captions, but the data is {data.summary()}.")
        if data.captions and flags.objective != "vae":
            flags = replace(flags, text_encoder=flags.text_encoder or DEFAULT_TEXT_ENCODER)
            encoder, tokenizer = load_text_encoder(str(flags.text_encoder))
            longest = getattr(encoder.config, "max_position_embeddings", flags.max_sequence_length)
            return cls(
                replace(flags, max_sequence_length=min(longest, flags.max_sequence_length)),
                data,
                None,
                vae,
                encoder,
                tokenizer,
            )
        return cls(flags, data, vae=vae)

    @property
    def grid(self) -> list[int]:
        """The height and width that the transformer sees."""
        return [side // vae_factor(self.vae) for side in self.data.shape[1:3]]

    def held_out(self) -> Dataset | None:
        """The data's own test or validation split, framed like the training split."""
        flags = replace(self.flags, resolution=self.data.shape[1:3], channels=self.data.shape[3])
        data = load_split(flags.train_data_dir, flags, held_out=True)
        return data if data and len(data) > 1 else None

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """What makes a run the same run. Paths and hardware do not."""
        models = {
            "base model": self.base and self.base.transformer,
            "--vae": self.vae,
            "--text_encoder": self.text_encoder,
        }
        return {
            **{f"--{name}": getattr(self.flags, name) for name in SETTINGS.split()},
            "--distill_from given": bool(self.flags.distill_from),
            "--validation_steps given": bool(self.flags.validation_steps),  # which can hold samples out
            "data (count, resolution, channels)": self.data.shape,
            "data (content)": self.data.digest,
            **{f"{name} (weights)": model and digest_model(model) for name, model in models.items()},
        }

    def credits(self) -> list[list[str]]:
        """Role, public name and licence of each pretrained part."""
        inherited = (self.base.config.training or {}).get("parts", []) if self.base else []
        sources = {
            "base model": self.flags.base,
            "autoencoder": self.flags.vae,
            "text encoder": self.flags.text_encoder,
        }
        own = [
            [role, hub_id(source) or "a local folder", licence_of(source)] for role, source in sources.items() if source
        ]
        return [*own, *inherited]


def check_base(flags: TrainFlags, base: MMDiTPipeline, data: Dataset) -> None:
    config = base.transformer.config
    if config.jump_embedding:
        raise UserError(f"{flags.base} is already distilled; start from its teacher.")
    if flags.distill_from and (config.prediction_type != "flow_prediction" or config.upsample_from):
        raise UserError("--distill_from takes a flow model that is not an upsampler.")
    if flags.objective == "ddpm" and config.prediction_type != "epsilon":
        raise UserError(f"{flags.base} is a flow model, and fine-tuning keeps that; leave --objective out.")
    if config.text_dim and base.text_encoder is None:
        raise UserError(f"{flags.base} has no text encoder, so captions cannot be encoded for it.")
    follows = "captions" if config.text_dim else "classes" if base.class_names else None
    if follows and not (data.captions if config.text_dim else data.class_names):
        raise UserError(f"{flags.base} follows {follows}, but the data is {data.summary()}.")
    if flags.distill_from and follows == "classes" and (new := set(data.class_names or []) - set(base.class_names)):
        raise UserError(f"The teacher does not know the classes {sorted(new)[:5]}; fine-tune it on them first.")
