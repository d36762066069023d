"""What was fine-tuned from SD3, in the formats of diffusers' own SD3."""

import shutil
from pathlib import Path

from .errors import UserError
from .hub.adapter import is_adapter_alone
from .modeling_mmdit import MMDiTTransformer2DModel
from .pipeline import check_configs, check_index, holds_sd3
from .pipeline_mmdit import ADAPTER, ADAPTER_RECORD, INDEX, read_adapter, read_record
from .pretrained import download, resolved_dtype
from .sd3.layout import has_sd3_layout, to_sd3
from .sd3.loading import stored_variant

ONE_FILE = "1000GB"  # ComfyUI does not read shards


def source_folder(source: str) -> Path:
    """Of a repo on the Hub, the encoders are not fetched."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    return download(source, [INDEX, ADAPTER, ADAPTER_RECORD, "transformer/*.json", "transformer/*.safetensors"])


def export_adapter(folder: Path, target: Path) -> None:
    """A run saves it in that format already."""
    read_adapter(folder / ADAPTER)  # which refuses a damaged file
    target.mkdir()
    shutil.copyfile(folder / ADAPTER, target / ADAPTER)


def export_transformer(folder: Path, target: Path) -> None:
    if not (folder / INDEX).is_file():
        raise UserError(f"{folder} holds neither a pipeline nor an adapter.")
    if holds_sd3(folder):
        raise UserError(f"{folder} is in diffusers' format already.")
    check_configs(folder)
    check_index(read_record(folder / INDEX))
    weights = folder / "transformer"
    model = MMDiTTransformer2DModel.from_pretrained(
        weights, variant=stored_variant(weights), dtype=resolved_dtype("auto", "transformer", weights)
    )
    if not has_sd3_layout(model.config):
        raise UserError(
            f"{folder} was not fine-tuned from SD3, or was distilled, so it does not fit diffusers' SD3 classes."
            " diffusers loads it as it is, with DiffusionPipeline.from_pretrained(FOLDER, trust_remote_code=True)."
        )
    to_sd3(model).save_pretrained(target, max_shard_size=ONE_FILE)


def export(folder: Path, target: Path) -> None:
    """`target` is a folder that does not exist yet."""
    if is_adapter_alone(folder):
        export_adapter(folder, target)
    else:
        export_transformer(folder, target)
