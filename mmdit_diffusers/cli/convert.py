"""`mmdit convert`: turn other people's weights into a pipeline."""

from pathlib import Path

import torch
from PIL import Image

from ..convert import convert_sd3, convert_tutorial_file
from ..errors import UserError
from ..hub import card
from ..pictures import grid
from ..pipeline import MMDiTPipeline
from ..storage import atomically
from .flags import ConvertFlags

STATE_DICT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


def converted(flags: ConvertFlags) -> MMDiTPipeline:
    source = Path(flags.source).expanduser()
    if source.is_file() and source.suffix != ".safetensors":
        return convert_tutorial_file(source, flags.num_heads)
    if source.suffix in STATE_DICT_SUFFIXES and not source.exists():
        raise UserError(f"{source} does not exist.")
    return convert_sd3(flags.source, flags.t5)


def draw_samples(pipe: MMDiTPipeline) -> Image.Image:
    output = pipe(
        class_labels=pipe.class_names[:10],
        num_images_per_prompt=2,
        num_inference_steps=20,
        generator=torch.Generator().manual_seed(0),
    )
    return grid(output.images, 10)


def run(flags: ConvertFlags) -> None:
    if flags.output_dir.exists() and any(flags.output_dir.iterdir()):
        raise UserError(f"--output_dir {flags.output_dir} is not empty; name a new folder.")
    pipe = converted(flags)
    with atomically(flags.output_dir.resolve()) as partial:
        partial.mkdir()
        if "class_labels" in pipe.inputs:  # SD3 would take long, and show nothing new
            draw_samples(pipe).save(partial / card.SAMPLES)
        pipe.save_pretrained(partial)
    print(f"Pipeline: {flags.output_dir}")
