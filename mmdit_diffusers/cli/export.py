"""`mmdit export`: write a fine-tuned SD3 model or LoRA in diffusers' own format."""

from ..errors import UserError
from ..export import export, source_folder
from ..pipeline_mmdit import ADAPTER
from ..storage import atomically
from .flags import ExportFlags


def run(flags: ExportFlags) -> None:
    target = flags.output_dir
    if target.exists() and any(target.iterdir()):
        raise UserError(f"--output_dir {target} is not empty; name a new folder.")
    folder = source_folder(flags.source)
    with atomically(target.resolve()) as partial:
        export(folder, partial)
    if (target / ADAPTER).exists():
        print(f"LoRA: {target / ADAPTER}\nLoad it with StableDiffusion3Pipeline's load_lora_weights({str(target)!r}).")
    else:
        print(f"Transformer: {target}\nLoad it with SD3Transformer2DModel.from_pretrained({str(target)!r}).")
