"""The installed pipeline: the shipped class, with faster model calls, safe loading, a card and guarded pushes."""

import math
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from diffusers import ModelMixin, loaders
from torch import Tensor, nn

from . import graphs, modeling_mmdit, pipeline_mmdit
from .errors import UserError, require
from .hardware import efficient_batch
from .hub import card
from .hub.adapter import BaseModel, adapter_base, is_adapter_alone
from .hub.files import DOWNLOAD_PATTERNS, shared_pictures
from .hub.push import Repo
from .pipeline_mmdit import (
    INDEX,
    MODELS,
    TEXT_ENCODERS,
    TOKENIZERS,
    Conditioning,
    Json,
    ModelCall,
    logger,
    model_fingerprint,
    pipeline_files,
    read_record,
)
from .pretrained import DOWNLOAD_OPTIONS, Precision, download, hub_id, load_whole, resolved_dtype
from .replay import Replayer, is_plain
from .sd3 import loading as sd3
from .sd3.adapters import adapter_from_sd3, has_sd3_names
from .sd3.layout import has_sd3_layout
from .visits import have_room, visiting

# Stock classes of the right kind only. transformers' Auto classes would offer to run the repo's code.
COMPONENTS = {
    "scheduler": r"diffusers\.\w+Scheduler",
    "vae": r"diffusers\.Autoencoder\w+",
    **dict.fromkeys(TEXT_ENCODERS, r"transformers\.(?!Auto)\w+Model\w*"),
    **dict.fromkeys(TOKENIZERS, r"transformers\.(?!Auto)\w*Tokenizer\w*"),
}
CLIPS = TEXT_ENCODERS[:2]  # SD3's
VISIT_LOCK = threading.Lock()
GRAPH_LOCK = threading.Lock()  # a CUDA graph has one set of inputs and outputs, whichever thread replays it


def in_slices(call: ModelCall, model: nn.Module) -> ModelCall:
    """`call`, on parts of the batch that suit the device."""

    def sliced(**inputs: Tensor) -> Tensor:
        latents = inputs["hidden_states"]
        count = math.ceil(len(latents) / efficient_batch(model, latents.shape[2:], latents.device))
        parts = {name: value.tensor_split(count) for name, value in inputs.items()}
        return torch.cat([call(**{name: parts[name][index] for name in parts}) for index in range(count)])

    return sliced


def one_at_a_time(call: ModelCall) -> ModelCall:
    def locked(**inputs: Tensor) -> Tensor:
        with GRAPH_LOCK:
            return call(**inputs)

    return locked


def check_configs(folder: Path) -> None:
    """diffusers would fail on these far from the cause."""
    for name in pipeline_files(folder):
        if name.endswith((INDEX, "config.json")) and not isinstance(read_record(folder / name), dict):
            raise UserError(f"{folder / name} is damaged: it holds no settings.")


def check_index(index: Json) -> None:
    if index.get("_class_name") != ["pipeline_mmdit", "MMDiTPipeline"]:
        raise UserError(f"This is a {index.get('_class_name')}, which is neither an MMDiT pipeline nor SD3.")
    version = index.get("format_version", 1)
    if version > pipeline_mmdit.FORMAT_VERSION:
        raise UserError(f"This pipeline has format {version}, which needs a newer mmdit_diffusers; upgrade it.")
    for name, allowed in COMPONENTS.items():
        library, kind = index.get(name, (None, None))
        if library is not None and not re.fullmatch(allowed, f"{library}.{kind}"):
            raise UserError(f"The {name} is a {library}.{kind}, which could run code from the repo; it is refused.")


def load_stored_text_encoder(folder: Path, class_name: str, dtype: Precision, variant: str | None) -> nn.Module:
    """As diffusers would, but missing weights are an error."""
    if isinstance(dtype, dict):
        dtype = dtype.get(folder.name, dtype.get("default"))
    if not any(folder.glob(f"*.{variant}[.-]*")):
        variant = None
    return load_whole(getattr(require("transformers", "text"), class_name), folder, dtype=dtype, variant=variant)


def holds_sd3(folder: Path) -> bool:
    return (folder / INDEX).is_file() and sd3.is_sd3_index(read_record(folder / INDEX))


def given_parts(options: Json) -> Json:
    """What `from_pretrained` was given for the pipeline itself, such as `text_encoder_3=None`."""
    for_loading = (*DOWNLOAD_OPTIONS, "use_safetensors", "trust_remote_code", "variant")
    return {name: value for name, value in options.items() if name not in for_loading}


def without_revision(options: Json) -> Json:
    """The options for a repo other than the one that was named."""
    return {name: value for name, value in options.items() if name != "revision"}


class MMDiTPipeline(pipeline_mmdit.MMDiTPipeline):
    __doc__ = pipeline_mmdit.MMDiTPipeline.__doc__
    source_folder: Path | None = None  # as it was named, or the snapshot of a Hub id
    weights_source: str | None = None  # the path or Hub id of its weights, beneath any adapter
    cuda_graphs: bool | None = None  # by default they are used if they pass a trial; with True they must
    text_encoders_visit = False

    def placed_on(self, device: torch.device) -> Self:
        """Like `to`, but text encoders that would crowd the device stay on the host, and visit it for each prompt."""
        for model in filter(None, [self.transformer, self.guide, self.vae]):
            model.to(device)
        self.text_encoders_visit = not have_room(self.text_encoders, device)
        return self if self.text_encoders_visit else self.to(device)

    def embed_prompts(self, prompts: Sequence[str]) -> Conditioning:
        if not self.text_encoders_visit:
            return super().embed_prompts(prompts)
        with VISIT_LOCK, visiting(self.text_encoders, self.device):
            return super().embed_prompts(prompts)

    def _model_call(self, model: ModelMixin) -> ModelCall:
        call = super()._model_call(model)
        if not is_plain(model):
            return call
        if not graphs.has_graphs(model.device):
            return in_slices(call, model)
        if self.cuda_graphs is False:
            return call
        return one_at_a_time(Replayer(call, model, required=bool(self.cuda_graphs)))

    @classmethod
    def download(cls, pretrained_model_name: str, **kwargs: Any) -> str:
        """Fetch the pipeline's data files, and none of its code."""
        patterns = DOWNLOAD_PATTERNS
        if holds_sd3(download(pretrained_model_name, [INDEX], **kwargs)):
            patterns = sd3.download_patterns(without=kwargs)
        return str(download(pretrained_model_name, patterns, **kwargs))

    @classmethod
    def load_config(cls, *args: Any, **kwargs: Any) -> Any:
        """Read the index, pointing it back from the source files in the folder to the installed classes."""
        result = super().load_config(*args, **kwargs)
        index = result[0] if isinstance(result, tuple) else result
        check_index(index)
        index["_class_name"] = cls.__name__
        for name in pipeline_mmdit.TRANSFORMERS:
            library, _ = index.get(name, (None, None))
            if library is not None:
                index[name] = [modeling_mmdit.__name__, "MMDiTTransformer2DModel"]
        return result

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike, **kwargs: Any) -> "MMDiTPipeline":
        """Load from a folder or a Hub id. No code from there is run, and nothing is unpickled.

        It may also hold diffusers' SD3, or an adapter of SD3 alone, which is loaded onto its base. A single file of
        SD3 will do too. With `dtype="auto"`, SD3's models keep the precision of their files, and others get float32.
        """
        source = os.fspath(pretrained_model_name_or_path)
        dtype = kwargs.pop("dtype", kwargs.pop("torch_dtype", None))
        place = cls._place_of(source, kwargs)
        if is_adapter_alone(place):
            base = adapter_base(place, source)
            options = without_revision(kwargs)
            pipe = cls._from_place(cls._place_of(base, options), base, dtype, options)
            require("peft", "lora")
            pipe.load_lora_weights(place, adapter_name="default")
        else:
            pipe = cls._from_place(place, source, dtype, kwargs)
        pipe.source_folder = place if place.is_dir() else None
        return pipe

    @classmethod
    def _place_of(cls, source: str, options: Json) -> Path:
        path = Path(source).expanduser()
        if path.is_dir():
            return path
        if path.suffix != ".safetensors":
            return Path(cls.download(source, **options))
        if not path.is_file():
            raise UserError(f"{source} does not exist.")
        return path

    @classmethod
    def _from_place(cls, place: Path, source: str, dtype: Precision, options: Json) -> "MMDiTPipeline":
        if place.is_file():
            pipe = cls(**sd3.load_single_file(place, dtype, given_parts(options), without_revision(options)))
        elif holds_sd3(place):
            pipe = cls(**sd3.load_folder(place, hub_id(source), dtype, given_parts(options)))
        else:
            pipe = cls._from_own_folder(place, source, dtype, options)
        pipe.weights_source = hub_id(source) or str(place.absolute())
        return pipe

    @classmethod
    def _from_own_folder(cls, folder: Path, source: str, dtype: Precision, options: Json) -> "MMDiTPipeline":
        if not (folder / INDEX).is_file():
            raise UserError(f"{source} holds no pipeline: it has no {INDEX}.")
        check_configs(folder)
        index = cls.load_config(folder)
        classes = {name: index.get(name, (None, None))[1] for name in TEXT_ENCODERS}
        if dtype == "auto" and classes["text_encoder_2"]:
            dtype = {name: resolved_dtype(dtype, name, folder / name) for name in MODELS}
        elif dtype == "auto":
            dtype = None
        encoders = {
            name: load_stored_text_encoder(folder / name, class_name, dtype, options.get("variant"))
            for name, class_name in classes.items()
            if class_name and name not in options
        }
        options = options | encoders | {"dtype": dtype, "use_safetensors": True, "trust_remote_code": False}
        try:
            return super().from_pretrained(folder.absolute(), **options)  # which it still finds after a `chdir`
        except ValueError as error:  # how diffusers says that weights do not fit their config, or lack a variant
            raise UserError(f"{source} cannot be loaded: {error}") from error

    def as_base(self) -> BaseModel:
        """How an adapter that is trained on these weights refers to them."""
        assert self.weights_source is not None
        training = self.config.training or {}
        is_stock = not training.keys() & {"run", "fused"}
        public_name = training.get("base_model") if is_stock else hub_id(self.weights_source)
        return BaseModel(self.weights_source, public_name, is_stock, model_fingerprint(self.transformer))

    def _in_own_names(self, state: dict[str, Tensor], metadata: Json) -> tuple[dict[str, Tensor], Json]:
        config = self.transformer.config
        if not (has_sd3_layout(config) and has_sd3_names(state)):
            return state, metadata
        without_settings = {key: value for key, value in metadata.items() if not key.startswith("transformer.")}
        if self.is_sd3:
            state = {key: value for key, value in state.items() if key.partition(".")[0] not in CLIPS}
        return adapter_from_sd3(state, metadata, config), without_settings

    def _load_into_encoders(self, state: dict[str, Tensor], metadata: Json, adapter_name: str) -> None:
        for name in {key.partition(".")[0] for key in state}.intersection(CLIPS):
            self._lora_loadable_modules = ("transformer", *CLIPS)
            has_settings = f"{name}.r" in metadata
            loaders.SD3LoraLoaderMixin.load_lora_into_text_encoder(
                state,
                network_alphas=None,
                text_encoder=getattr(self, name),
                prefix=name,
                adapter_name=adapter_name,
                metadata=metadata if has_settings else None,
                _pipeline=self,
            )
        if (
            len(self._lora_loadable_modules) > 1
        ):  # an earlier adapter may be active in a CLIP that this one leaves alone
            self.set_adapters(adapter_name)

    def _describe(self, folder: Path) -> None:
        """Write the card. A loaded pipeline whose weights are unchanged brings its pictures, results and card along."""
        source = self._origin
        if source and self.is_stored_in(source):
            for name in (*shared_pictures(source), card.RESULTS, card.CARD):
                if (source / name).is_file() and not (folder / name).exists():
                    shutil.copyfile(source / name, folder / name)
        card.write_card(folder)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool | None = None,
        allow_copies: bool = False,
        token: str | None = None,
        commit_message: str | None = None,
        variant: str | None = None,
        **kwargs: Any,
    ) -> str:
        """Upload to a private repo. A public one, new or existing, needs `private=False`.

        A model that copies its training images needs `allow_copies` too. `revision`, `create_pr` and
        `commit_description` are those of the Hub's client.
        """
        repo = Repo(repo_id, public=private is False, token=token, allow_copies=allow_copies)
        repo.check_copies(self.known_copies())  # before an empty public repo is made
        repo.prepare(logger.warning)
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder, variant=variant)
            return repo.push(Path(folder), commit_message, adds_variant=bool(variant), **kwargs)
