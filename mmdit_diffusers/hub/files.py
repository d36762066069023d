"""Which of a saved folder's files may be shared, and what the folder says about itself."""

import json
from pathlib import Path

from ..pipeline_mmdit import (
    ADAPTER,
    ADAPTER_RECORD,
    CARD,
    INDEX,
    LOSS_PLOT,
    MODELS,
    RESULTS,
    SAMPLES,
    TEXT_ENCODERS,
    TOKENIZER_FILES,
    TOKENIZERS,
    Json,
    call_inputs,
    copies_too_much,
    current_results,
    folder_copies,
    is_pipeline_file,
    pipeline_files,
    read_record,
    shareable,
)
from ..storage import atomically
from .adapter import is_adapter_alone

STATE = "state.json"  # of a checkpoint
AUTOENCODER_CONFIG = "config.json"
AUTOENCODER_WEIGHTS = "diffusion_pytorch_model.safetensors"
# What loading a pipeline from the Hub fetches, which is no code.
DOWNLOAD_PATTERNS = [
    INDEX,
    "scheduler/scheduler_config.json",
    *(
        f"{component}/{name}"
        for component in MODELS
        for name in ("config.json", "*model*.safetensors", "*model.safetensors.index*.json")
    ),
    *(f"{tokenizer}/{name}" for tokenizer in TOKENIZERS for name in TOKENIZER_FILES),
    ADAPTER,
    ADAPTER_RECORD,
    CARD,
    SAMPLES,
    LOSS_PLOT,
    RESULTS,
]


def is_pipeline(folder: Path) -> bool:
    """Otherwise it is an adapter or an autoencoder on its own, if it is anything."""
    return (folder / INDEX).is_file()


def record_file(folder: Path) -> Path:
    """The config that holds the folder's training record."""
    if is_adapter_alone(folder):
        return folder / ADAPTER_RECORD
    return folder / (INDEX if is_pipeline(folder) else AUTOENCODER_CONFIG)


def training_of(config: Json) -> Json:
    """The training record in a pipeline's index or an autoencoder's config."""
    return config.get("training") or config.get("_training") or {}


def training_record(folder: Path) -> Json:
    path = record_file(folder)
    return training_of(read_record(path)) if path.is_file() else {}


def as_json(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def store_license(folder: Path, license_id: str) -> None:
    path = record_file(folder)
    config = read_record(path)
    key = "_training" if path.name == AUTOENCODER_CONFIG else "training"
    config[key] = training_of(config) | {"license": license_id}
    with atomically(path) as partial:
        partial.write_bytes(as_json(config))


def samples_are_safe(folder: Path) -> bool:
    """Whether a samples.png there can be ours, and free of training images."""
    # An autoencoder or a paired model is previewed on training images, so the trainer gives it no samples.png.
    if is_pipeline(folder):
        if "control_image" in call_inputs(read_record(folder / "transformer" / "config.json"), has_text_encoder=False):
            return False
    elif not is_adapter_alone(folder):
        return False
    # The trainer leaves out the copies that it finds. Those that an evaluation found later may be in the picture.
    copies = folder_copies(folder)
    return not (copies and copies.get("evaluated") and copies_too_much(copies["share"]))


def shared_pictures(folder: Path) -> list[str]:
    names = [name for name in (SAMPLES, LOSS_PLOT) if (folder / name).is_file()]
    return [name for name in names if name != SAMPLES or samples_are_safe(folder)]


def model_files(folder: Path) -> list[str]:
    if is_adapter_alone(folder):
        return [ADAPTER, ADAPTER_RECORD]
    if not is_pipeline(folder):
        return [AUTOENCODER_CONFIG, AUTOENCODER_WEIGHTS]
    index = read_record(folder / INDEX)
    optional = ("guide", "vae", *TEXT_ENCODERS, *TOKENIZERS)
    unused = [component for component in optional if not index.get(component, [None])[0]]
    names = [name for name in pipeline_files(folder) if name.partition("/")[0] not in unused]
    if (folder / ADAPTER).is_file():
        names.append(ADAPTER)
    return names


def shared_files(folder: Path) -> dict[str, Path | bytes]:
    """All that goes to the Hub but the card, by its name there."""
    files: dict[str, Path | bytes] = {name: folder / name for name in [*model_files(folder), *shared_pictures(folder)]}
    record = record_file(folder)
    if record.name == AUTOENCODER_CONFIG:
        return files
    index = read_record(record)
    training = shareable(index.get("training"))
    if copies := folder_copies(folder):  # diffusers alone downloads no evaluation, so the index must tell
        training = (training or {}) | {"copies": copies}
    files[record.name] = as_json(index | {"training": training})
    if results := current_results(folder):
        files[RESULTS] = as_json(results)
    return files


def generated_among(names: set[str]) -> set[str]:
    """Those of a repo's files that a push may have written, but for the card. The others are its owner's."""
    others = (ADAPTER, ADAPTER_RECORD, SAMPLES, LOSS_PLOT, RESULTS)
    generated = {name for name in names if is_pipeline_file(name) or name in others}
    if AUTOENCODER_WEIGHTS in names:
        generated |= names & {AUTOENCODER_CONFIG, AUTOENCODER_WEIGHTS}
    return generated
