"""The installed pipeline: the shipped class, with safe loading, a model card and guarded pushes."""

import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError
from torch import Tensor

from . import modeling_mmdit, pipeline_mmdit
from .errors import UserError, require
from .hardware import efficient_batch
from .hub import card
from .hub.push import SHARED_FILES, Repo
from .pretrained import load_whole
from .replay import is_plain, replaying

DOWNLOAD_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")
# Stock classes of the right kind only. transformers' Auto classes would offer to run the repo's code.
COMPONENTS = {
    "scheduler": r"diffusers\.\w+Scheduler",
    "vae": r"diffusers\.Autoencoder\w+",
    "text_encoder": r"transformers\.(?!Auto)\w+Model\w*",
    "tokenizer": r"transformers\.(?!Auto)\w*Tokenizer\w*",
}


class MMDiTPipeline(pipeline_mmdit.MMDiTPipeline):
    __doc__ = pipeline_mmdit.MMDiTPipeline.__doc__
    source_folder: Path | None = None
    cuda_graphs = True

    def _model_call(self) -> Callable[..., Tensor]:
        call, model = super()._model_call(), self.transformer
        if not is_plain(model):
            return call
        if model.device.type == "cuda":
            return replaying(call, model) if self.cuda_graphs else call

        def in_slices(**inputs: Tensor) -> Tensor:
            latents = inputs["hidden_states"]
            count = math.ceil(len(latents) / efficient_batch(model, latents.shape[2:], latents.device))
            parts = zip(*(value.tensor_split(count) for value in inputs.values()), strict=True)
            return torch.cat([call(**dict(zip(inputs, part, strict=True))) for part in parts])

        return in_slices

    @classmethod
    def download(cls, pretrained_model_name: str, **kwargs: Any) -> str:
        """Fetch the pipeline's data files, and none of its code."""
        options = {key: kwargs[key] for key in DOWNLOAD_OPTIONS if key in kwargs}
        try:
            return snapshot_download(
                pretrained_model_name, allow_patterns=SHARED_FILES, ignore_patterns="*.py", **options
            )
        except (HFValidationError, RepositoryNotFoundError, LocalEntryNotFoundError) as error:
            problem = "is neither a folder nor a repo on the Hub that can be reached with your login"
            raise UserError(f"{pretrained_model_name!r} {problem}: {error}") from error

    @classmethod
    def load_config(cls, *args: Any, **kwargs: Any) -> Any:
        """Read the index, pointing it back from the source files in the folder to the installed classes."""
        result = super().load_config(*args, **kwargs)
        index = result[0] if isinstance(result, tuple) else result
        if index.get("_class_name") != ["pipeline_mmdit", "MMDiTPipeline"]:
            raise UserError(f"This is a {index.get('_class_name')}, not an MMDiT pipeline; see `mmdit convert`.")
        if (version := index.get("format_version", 1)) > pipeline_mmdit.FORMAT_VERSION:
            raise UserError(f"This pipeline has format {version}, which needs a newer mmdit_diffusers; upgrade it.")
        index["_class_name"] = cls.__name__
        index["transformer"] = [modeling_mmdit.__name__, "MMDiTTransformer2DModel"]
        for name, allowed in COMPONENTS.items():
            library, kind = index.get(name, (None, None))
            if library is not None and not re.fullmatch(allowed, f"{library}.{kind}"):
                raise UserError(f"The {name} is a {library}.{kind}, which could run code from the repo; it is refused.")
        return result

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike, **kwargs: Any) -> "MMDiTPipeline":
        """Load from a folder or a Hub id. No code from there is run, and nothing is unpickled."""
        folder = Path(pretrained_model_name_or_path).expanduser()
        if not folder.is_dir():
            folder = Path(cls.download(os.fspath(pretrained_model_name_or_path), **kwargs))
        if not (folder / cls.config_name).is_file():
            raise UserError(f"{pretrained_model_name_or_path} holds no pipeline: it has no {cls.config_name}.")
        kind = cls.load_config(folder).get("text_encoder", (None, None))[1]
        if kind and "text_encoder" not in kwargs:
            dtype, variant = kwargs.get("dtype", kwargs.get("torch_dtype")), kwargs.get("variant")
            kwargs["text_encoder"] = load_whole(
                getattr(require("transformers", "text"), kind),
                folder / "text_encoder",
                dtype=dtype.get("text_encoder", dtype.get("default")) if isinstance(dtype, dict) else dtype,
                variant=variant if any(folder.glob(f"text_encoder/*.{variant}[.-]*")) else None,
            )
        pipe = super().from_pretrained(folder, **kwargs | {"use_safetensors": True, "trust_remote_code": False})
        pipe.source_folder = folder
        return pipe

    def save_pretrained(self, save_directory: str | os.PathLike, push_to_hub: bool = False, **kwargs: Any) -> None:
        """Save with a model card. A loaded pipeline brings its pictures, results and edited card along."""
        folder = Path(save_directory)
        super().save_pretrained(folder, push_to_hub, **kwargs)
        for name in card.COMPANIONS:
            if self.source_folder and (self.source_folder / name).is_file() and not (folder / name).exists():
                shutil.copyfile(self.source_folder / name, folder / name)
        card.write_card(folder)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool | None = None,
        token: str | None = None,
        commit_message: str | None = None,
        variant: str | None = None,
        **kwargs: Any,
    ) -> str:
        """Upload to a private repo. A public one, new or existing, needs `private=False`."""
        repo = Repo(repo_id, public=private is False, token=token)
        repo.prepare()
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder, variant=variant)
            return repo.push(Path(folder), commit_message, **kwargs)
