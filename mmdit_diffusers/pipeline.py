"""The installed pipeline: the shipped class, with faster model calls, safe loading, a card and guarded pushes."""

import math
import os
import re
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any

import torch
from diffusers import ModelMixin
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError
from torch import Tensor, nn

from . import graphs, modeling_mmdit, pipeline_mmdit
from .errors import UserError, require
from .hardware import efficient_batch
from .hub import card
from .hub.files import DOWNLOAD_PATTERNS, shared_pictures
from .hub.push import Repo
from .pipeline_mmdit import INDEX, Json, ModelCall, logger, pipeline_files, read_record
from .pretrained import load_whole
from .replay import Replayer, is_plain

DOWNLOAD_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")
# Stock classes of the right kind only. transformers' Auto classes would offer to run the repo's code.
COMPONENTS = {
    "scheduler": r"diffusers\.\w+Scheduler",
    "vae": r"diffusers\.Autoencoder\w+",
    "text_encoder": r"transformers\.(?!Auto)\w+Model\w*",
    "tokenizer": r"transformers\.(?!Auto)\w*Tokenizer\w*",
}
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
        raise UserError(f"This is a {index.get('_class_name')}, not an MMDiT pipeline; see `mmdit convert`.")
    version = index.get("format_version", 1)
    if version > pipeline_mmdit.FORMAT_VERSION:
        raise UserError(f"This pipeline has format {version}, which needs a newer mmdit_diffusers; upgrade it.")
    for name, allowed in COMPONENTS.items():
        library, kind = index.get(name, (None, None))
        if library is not None and not re.fullmatch(allowed, f"{library}.{kind}"):
            raise UserError(f"The {name} is a {library}.{kind}, which could run code from the repo; it is refused.")


def load_stored_text_encoder(folder: Path, class_name: str, options: Json) -> nn.Module:
    """As diffusers would, given the same `options`, but missing weights are an error."""
    dtype = options.get("dtype", options.get("torch_dtype"))
    if isinstance(dtype, dict):
        dtype = dtype.get("text_encoder", dtype.get("default"))
    variant = options.get("variant")
    if not any(folder.glob(f"*.{variant}[.-]*")):
        variant = None
    return load_whole(getattr(require("transformers", "text"), class_name), folder, dtype=dtype, variant=variant)


class MMDiTPipeline(pipeline_mmdit.MMDiTPipeline):
    __doc__ = pipeline_mmdit.MMDiTPipeline.__doc__
    source_folder: Path | None = None  # as it was named, or the snapshot of a Hub id
    cuda_graphs: bool | None = None  # by default they are used if they pass a trial; with True they must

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
        options = {key: kwargs[key] for key in DOWNLOAD_OPTIONS if key in kwargs}
        try:
            return snapshot_download(pretrained_model_name, allow_patterns=DOWNLOAD_PATTERNS, **options)
        except (HFValidationError, RepositoryNotFoundError, LocalEntryNotFoundError) as error:
            problem = "is neither a folder nor a repo on the Hub that can be reached with your login"
            raise UserError(f"{pretrained_model_name!r} {problem}: {error}") from error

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
        """Load from a folder or a Hub id. No code from there is run, and nothing is unpickled."""
        source = os.fspath(pretrained_model_name_or_path)
        folder = Path(source).expanduser()
        if not folder.is_dir():
            folder = Path(cls.download(source, **kwargs))
        if not (folder / cls.config_name).is_file():
            raise UserError(f"{source} holds no pipeline: it has no {cls.config_name}.")
        check_configs(folder)
        _, text_encoder = cls.load_config(folder).get("text_encoder", (None, None))
        if text_encoder and "text_encoder" not in kwargs:
            kwargs["text_encoder"] = load_stored_text_encoder(folder / "text_encoder", text_encoder, kwargs)
        kwargs |= {"use_safetensors": True, "trust_remote_code": False}
        try:
            pipe = super().from_pretrained(folder.absolute(), **kwargs)  # which it still finds after a `chdir`
        except ValueError as error:  # how diffusers says that weights do not fit their config, or lack a variant
            raise UserError(f"{source} cannot be loaded: {error}") from error
        pipe.source_folder = folder
        return pipe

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
