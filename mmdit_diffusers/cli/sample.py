"""`mmdit sample`: draw pictures into a grid, a folder or an npz."""

import itertools
import math
from dataclasses import fields, replace
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from ..drawing.commands import command
from ..drawing.export import Describer, SampleFolder, next_number, write_arrays
from ..drawing.files import ANIMATION_SUFFIXES, holds_units, there_and_back, write_animation, write_grid
from ..drawing.plans import Settings
from ..drawing.sampler import Batch, Sampler
from ..errors import UserError
from ..pictures import SMALLEST_CELL, grid
from ..pipeline_mmdit import SAMPLES, MMDiTPipeline, decode_latents, to_pil
from .choosing import Choice, choose
from .flags import SampleFlags
from .loading import open_sampler

MOST_VALUES_IN_MEMORY = 2**28
LAST_STEP_MILLISECONDS = 1500


def is_same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():  # also by a hard link, or in another case of letters
        return first.samefile(second)
    return first.resolve() == second.resolve()


def is_folder(output: Path) -> bool:
    return not output.suffix or output.is_dir()


def is_arrays(output: Path) -> bool:
    return not is_folder(output) and output.suffix.lower() == ".npz"


def check_formats(flags: SampleFlags) -> None:
    if flags.animation and flags.animation.suffix.lower() not in ANIMATION_SUFFIXES:
        raise UserError("--animation must end in .gif or .webp.")
    if is_folder(flags.output) or is_arrays(flags.output):
        return
    if Image.registered_extensions().get(flags.output.suffix.lower()) not in Image.SAVE:
        raise UserError(f"--output {flags.output} is no image format; end it in .png or .npz, or name a folder.")


def protect_inputs(flags: SampleFlags, source_folder: Path | None) -> None:
    outputs = {"--output": flags.output, "--animation": flags.animation}
    protected = [("the input picture", flags.image), ("the mask", flags.mask_image)]
    protected += [("the control picture", path) for path in flags.control_image]
    if source_folder:  # a push would upload whatever took its place, unchecked
        protected.append(("the model card's picture", source_folder / SAMPLES))
    for (flag, output), (what, path) in itertools.product(outputs.items(), protected):
        if not output or not path:
            continue
        if path.is_dir() and output.resolve().is_relative_to(path.resolve()):
            raise UserError(f"{flag} {output} lies among the control pictures; name a place outside {path}.")
        if is_same_file(output, path):
            raise UserError(f"{flag} {output} would overwrite {what}; name another file.")
    if flags.animation and is_same_file(flags.animation, flags.output):
        raise UserError(f"--output and --animation are both {flags.output}; name two files.")


def check_memory(flags: SampleFlags, count: int, channels: int, size: tuple[int, int]) -> None:
    if is_folder(flags.output) and not flags.animation:
        return
    values_each = channels * math.prod(size)
    if flags.animation or not is_arrays(flags.output):
        values_each = max(values_each, SMALLEST_CELL**2)
    if count * values_each > MOST_VALUES_IN_MEMORY:
        raise UserError(f"{count:,} pictures are too many for a grid, an npz or an animation; give --output a folder.")


def with_small_picture_as_control(flags: SampleFlags, pipe: MMDiTPipeline) -> SampleFlags:
    if not pipe.transformer.config.upsample_from or not flags.image:
        return flags
    return replace(flags, image=None, control_image=[flags.image, *flags.control_image])


class Denoising:
    """Keeps every step's pictures, from all batches."""

    def __init__(self, pipe: MMDiTPipeline) -> None:
        self.pipe = pipe
        self.steps: dict[int, list[Image.Image]] = {}

    def __call__(self, step: int, latents: Tensor) -> None:
        pixel_format = self.pipe.pixel_format
        images = pixel_format.from_signed(decode_latents(self.pipe.vae, latents))
        self.steps.setdefault(step, []).extend(to_pil(images, pixel_format))


def write_file(path: Path, batches: list[Batch], columns: int, describer: Describer) -> None:
    if is_arrays(path):
        write_arrays(path, batches, describer)
        return
    pixel_format = describer.sampler.pipe.pixel_format
    write_grid(path, torch.cat([batch.images for batch in batches]), columns, pixel_format)
    if not holds_units(path, pixel_format):
        print(f"{path} is an 8-bit view. For every band in the data's units, give --output a folder, .tiff or .npz.")


def draw(flags: SampleFlags, sampler: Sampler, settings: Settings, choice: Choice, first: int) -> None:
    morph_command = command(sampler, settings, choice.keys, morph=flags.morph) if flags.morph else None
    describer = Describer(sampler, settings, morph_command=morph_command)
    folder = SampleFolder(flags.output, describer, first) if is_folder(flags.output) else None
    denoising = Denoising(sampler.pipe) if flags.animation and not flags.morph else None
    kept = []
    with tqdm(desc="Sampling", total=choice.count, unit="image", leave=False, delay=1) as progress:
        for batch in sampler.draw(choice.plans, settings, denoising):
            if folder:
                folder.add(batch)
            if not folder or flags.animation:
                kept.append(batch)
            progress.update(len(batch.plans))
    if not folder:
        write_file(flags.output, kept, choice.columns, describer)
    print(f"Wrote {choice.count} images to {flags.output}")

    if not flags.animation:
        return
    if denoising:
        frames = [grid(pictures, choice.columns) for pictures in denoising.steps.values()]
        write_animation(flags.animation, frames, LAST_STEP_MILLISECONDS)
    else:
        pictures = [picture for batch in kept for picture in to_pil(batch.images, sampler.pipe.pixel_format)]
        write_animation(flags.animation, there_and_back([grid([picture]) for picture in pictures]))
    print(f"Wrote {flags.animation}")


def run(flags: SampleFlags) -> None:
    check_formats(flags)
    sampler = open_sampler(flags)
    protect_inputs(flags, sampler.pipe.source_folder)
    flags = with_small_picture_as_control(flags, sampler.pipe)
    settings = sampler.complete(Settings(**{field.name: getattr(flags, field.name) for field in fields(Settings)}))
    first = next_number(flags.output) if is_folder(flags.output) else 0
    choice = choose(sampler.pipe, flags, first)
    check_memory(flags, choice.count, sampler.pipe.image_shape[0], sampler.final_size(settings))
    draw(flags, sampler, settings, choice, first)
