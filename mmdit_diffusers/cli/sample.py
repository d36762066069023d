import math
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from ..data.images import Framing
from ..errors import UserError
from ..evaluation.generation import default_batch_size, generators
from ..pictures import grid
from ..pipeline import MMDiTPipeline
from ..pipeline_mmdit import decode_latents, to_pil
from .flags import SampleFlags
from .loading import mixed_precision, open_pipeline

GRID_IMAGES = 160  # about the most that a default grid holds


def requests(pipe: MMDiTPipeline, flags: SampleFlags) -> tuple[str | None, list[Any]]:
    """The pipeline argument that says what to draw, and its values."""
    names = pipe.class_names
    if flags.prompt and flags.class_labels:
        raise UserError("Give --prompt or --class_labels, not both.")
    if flags.prompt or (pipe.transformer.config.text_dim and not flags.class_labels):
        return "prompt", flags.prompt or [(pipe.config.training or {}).get("prompt", "")]
    if not (names or flags.class_labels):
        return None, [None]
    labels = [int(word) if word not in names and word.isdecimal() else word for word in flags.class_labels]
    return "class_labels", [names[index] for index in pipe.class_ids(labels or names)] if names else labels


def editing_options(pipe: MMDiTPipeline, flags: SampleFlags) -> dict[str, Any]:
    _, height, width = pipe.image_shape
    size = pipe.transformer.config.upsample_from or (flags.height or height, flags.width or width)
    pictures = {"image": (flags.image, "white"), "mask_image": (flags.mask_image, "black")}
    framed = {
        key: Framing((size[0], size[1]), background=colour).picture(path)
        for key, (path, colour) in pictures.items()
        if path
    }
    return {"strength": flags.strength, **framed}


def upsample(upsampler: MMDiTPipeline, images: Tensor, asked: dict[str, Any], noise: Any) -> Tensor:
    config = upsampler.transformer.config
    if list(images.shape[1:]) != [config.in_channels, *(config.upsample_from or [])]:
        takes = (
            f"{config.in_channels} channels at {config.upsample_from}" if config.upsample_from else "no small pictures"
        )
        raise UserError(f"--upsampler takes {takes}, but the pictures are {list(images.shape[1:])}.")
    follows = "prompt" if config.text_dim else "class_labels" if upsampler.class_names else None
    if follows and follows not in asked:
        raise UserError(f"--upsampler needs a {follows}, which the first pipeline does not have.")
    return upsampler(
        image=images, **({follows: asked[follows]} if follows else {}), generator=noise, output_type="pt"
    ).images


def check_outputs(flags: SampleFlags, count: int) -> list[Path]:
    """The names of single files, or none for a grid."""
    if flags.animation and flags.animation.suffix.lower() not in (".gif", ".webp"):
        raise UserError("--animation must end in .gif or .webp.")
    if flags.output.suffix and not flags.output.is_dir():
        if Image.registered_extensions().get(flags.output.suffix.lower()) not in Image.SAVE:
            raise UserError(f"--output {flags.output} is no image format; end it in .png, or name a folder.")
        if any(path and path.resolve() == flags.output.resolve() for path in (flags.image, flags.mask_image)):
            raise UserError(f"--output {flags.output} would overwrite the input picture.")
        return []
    taken = [int(path.stem) for path in flags.output.glob("*.png") if path.stem.isdecimal()]
    return [flags.output / f"{max(taken, default=-1) + 1 + index:05}.png" for index in range(count)]


def run(flags: SampleFlags) -> None:
    pipe = open_pipeline(flags.pipeline, flags.device)
    upsampler = open_pipeline(flags.upsampler, flags.device) if flags.upsampler else None
    if flags.lora:
        pipe.load_lora_weights(flags.lora)
    argument, values = requests(pipe, flags)
    repeats = flags.num_images_per_prompt or (max(1, min(8, GRID_IMAGES // len(values))) if argument else 64)
    values = [value for value in values for _ in range(repeats)]
    files = check_outputs(flags, len(values))
    names = ("negative_prompt", "height", "width", "num_inference_steps", "guidance_scale")
    options = {name: getattr(flags, name) for name in names} | editing_options(pipe, flags)
    frames: dict[int, list[Image.Image]] = {}

    def record(_: Any, step: int, timestep: Tensor, tensors: dict[str, Tensor]) -> None:
        frames.setdefault(step, []).extend(to_pil((decode_latents(pipe.vae, tensors["latents"]) / 2 + 0.5).clamp(0, 1)))

    pictures, batch_size = [], flags.batch_size or default_batch_size(pipe)
    for start in tqdm(range(0, len(values), batch_size), "Sampling", leave=False, delay=1):
        part = values[start : start + batch_size]
        asked: dict[str, Any] = {argument: part} if argument else {"num_images_per_prompt": len(part)}
        noise: list[torch.Generator] = generators(flags.seed, range(start, start + len(part)))
        with mixed_precision(pipe, flags):
            callback = record if flags.animation else None
            images = pipe(**asked, **options, generator=noise, output_type="pt", callback_on_step_end=callback).images
            images = upsample(upsampler, images, asked, noise) if upsampler else images
        (flags.output if files else flags.output.parent).mkdir(parents=True, exist_ok=True)
        for index, picture in enumerate(to_pil(images), start):
            picture.save(files[index]) if files else pictures.append(picture)

    columns = repeats if argument and 2 < repeats <= 32 else math.ceil(math.sqrt(len(values)))
    if not files:
        (grid(pictures, columns) if pictures[1:] else pictures[0]).save(flags.output)
    print(f"Wrote {len(values)} images to {flags.output}")
    if flags.animation:
        first, *rest = (grid(frame, columns) for frame in frames.values())
        flags.animation.parent.mkdir(parents=True, exist_ok=True)
        first.save(flags.animation, save_all=True, append_images=rest, duration=[100] * len(rest) + [1500], loop=0)
        print(f"Wrote {flags.animation}")
