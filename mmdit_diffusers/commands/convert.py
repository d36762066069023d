from pathlib import Path

from ..errors import UserError
from ..flags import ConvertFlags
from ..hub.convert import convert_sd3, convert_tutorial_file
from ..storage import atomically


def run(flags: ConvertFlags) -> None:
    if flags.output_dir.exists() and any(flags.output_dir.iterdir()):
        raise UserError(f"--output_dir {flags.output_dir} is not empty; name a new folder.")
    source = Path(flags.source)
    if source.suffix in (".pt", ".pth", ".bin", ".ckpt") and not source.exists():
        raise UserError(f"{source} does not exist.")
    pipe = convert_tutorial_file(source, flags.num_heads) if source.is_file() else convert_sd3(flags.source)
    with atomically(flags.output_dir.resolve()) as partial:
        pipe.save_pretrained(partial)
    print(f"Pipeline: {flags.output_dir}")
