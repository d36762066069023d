from pathlib import Path
from typing import Any

import torch

from ..convert import convert_sd3, convert_tutorial_file
from ..errors import UserError
from ..hub.card import SAMPLES
from ..pictures import grid
from ..storage import atomically
from .flags import ConvertFlags


def run(flags: ConvertFlags) -> None:
    if flags.output_dir.exists() and any(flags.output_dir.iterdir()):
        raise UserError(f"--output_dir {flags.output_dir} is not empty; name a new folder.")
    source = Path(flags.source)
    if source.suffix in (".pt", ".pth", ".bin", ".ckpt") and not source.exists():
        raise UserError(f"{source} does not exist.")
    pipe = convert_tutorial_file(source, flags.num_heads) if source.is_file() else convert_sd3(flags.source)
    with atomically(flags.output_dir.resolve()) as partial:
        if names := pipe.class_names[:10]:  # an SD3 model has nothing to draw from without its text encoders
            partial.mkdir()
            call: dict[str, Any] = {
                "num_images_per_prompt": 2,
                "num_inference_steps": 20,
                "generator": torch.Generator().manual_seed(0),
            }
            grid(pipe(class_labels=names, **call).images, 10).save(partial / SAMPLES)
        pipe.save_pretrained(partial)
    print(f"Pipeline: {flags.output_dir}")
