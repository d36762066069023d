"""`mmdit sample`: draw pictures into a grid or a folder."""

import itertools
import math
from pathlib import Path

from PIL import Image, ImageOps
from torch import Generator, Tensor
from tqdm import tqdm

from ..data.images import Framing, allow_large_images, open_image
from ..errors import UserError, require
from ..evaluation.generation import CallArguments, call_arguments, default_batch_size, generators
from ..pictures import grid
from ..pipeline import MMDiTPipeline
from ..pipeline_mmdit import SAMPLES, decode_latents, mask_weights, to_pil
from .flags import SampleFlags
from .loading import mixed_precision, open_pipeline

GRID_IMAGES = 160  # about the most that a default grid holds
UNCONDITIONAL_IMAGES = 64
MOST_GRID_PIXELS = 2**28


def follows(pipe: MMDiTPipeline) -> str | None:
    """The name of the argument that takes its prompts or classes."""
    return next((name for name in pipe.inputs if name not in ("attributes", "control_image")), None)


def default_prompt(pipe: MMDiTPipeline, flags: SampleFlags) -> str:
    """A picture that is given must not be steered towards a subject that nobody asked for."""
    if flags.image:
        return ""
    training = pipe.config.training or {}
    return training.get("example_prompt") or training.get("prompt") or ""


def chosen_conditions(pipe: MMDiTPipeline, flags: SampleFlags) -> list[str]:
    """The prompts or class names to draw, each once. An unconditional model has one, which is empty."""
    takes_text = bool(pipe.transformer.config.text_dim)
    names = pipe.class_names
    if flags.prompt and not takes_text:
        remedy = "; use --class_labels" if names else ""
        raise UserError(f"This model was not trained on text, so it takes no prompt{remedy}.")
    if flags.class_labels and not names:
        raise UserError("This model has no classes, so it takes no --class_labels.")
    if takes_text:
        return flags.prompt or [default_prompt(pipe, flags)]
    if not flags.class_labels:
        return names or [""]
    labels = [int(word) if word not in names and word.isdecimal() else word for word in flags.class_labels]
    return [names[index] for index in pipe.class_ids(labels)]


def default_repeats(pipe: MMDiTPipeline, conditions: list[str]) -> int:
    if not follows(pipe):
        return UNCONDITIONAL_IMAGES
    return max(1, min(8, GRID_IMAGES // len(conditions)))


def framed_mask(path: Path, size: tuple[int, int]) -> Image.Image:
    """Cropped like the picture. It is read first, because framing would flatten its depth and transparency."""
    allow_large_images()
    try:
        with open_image(path) as mask:
            weights = mask_weights(mask)
    except (OSError, ValueError) as error:
        raise UserError(f"--mask_image {path}: {error}") from error
    height, width = size
    return ImageOps.fit(Image.fromarray((weights * 255).round().astype("uint8")), (width, height))


def call_options(pipe: MMDiTPipeline, flags: SampleFlags) -> CallArguments:
    """The arguments that all batches share."""
    height, width = pipe.output_size(flags.height, flags.width)
    options: CallArguments = {
        "height": height,
        "width": width,
        "negative_prompt": flags.negative_prompt,
        "num_inference_steps": flags.num_inference_steps,
        "guidance_scale": flags.guidance_scale,
        "strength": flags.strength,
    }
    size = pipe.image_size((height, width))
    if flags.image:
        options["image"] = Framing(size).picture(flags.image)
    if flags.mask_image:
        options["mask_image"] = framed_mask(flags.mask_image, size)
    return options


def check_upsampler(upsampler: MMDiTPipeline, pipe: MMDiTPipeline, size: tuple[int, int]) -> None:
    if not upsampler.transformer.config.upsample_from:
        raise UserError("--upsampler takes no small pictures; it must be a model trained with --upsample_from.")
    channels = upsampler.image_shape[0]
    small_size = list(upsampler.transformer.config.upsample_from)
    drawn = [pipe.image_shape[0], *size]
    if drawn != [channels, *small_size]:
        raise UserError(f"--upsampler takes {channels} channels at {small_size}, but the pictures are {drawn}.")
    if follows(upsampler) not in (None, follows(pipe)):
        raise UserError(f"--upsampler needs a {follows(upsampler)}, which the first pipeline does not have.")


def is_same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():  # also by a hard link, or in another case of letters
        return first.samefile(second)
    return first.resolve() == second.resolve()


def check_outputs(flags: SampleFlags, pipe: MMDiTPipeline) -> None:
    if flags.animation and flags.animation.suffix.lower() not in (".gif", ".webp"):
        raise UserError("--animation must end in .gif or .webp.")
    if is_grid(flags.output) and Image.registered_extensions().get(flags.output.suffix.lower()) not in Image.SAVE:
        raise UserError(f"--output {flags.output} is no image format; end it in .png, or name a folder.")
    outputs = {"--output": flags.output, "--animation": flags.animation}
    protected = {"the input picture": flags.image, "the mask": flags.mask_image}
    if pipe.source_folder:  # a push would upload whatever took its place, unchecked
        protected["the model card's picture"] = pipe.source_folder / SAMPLES
    for (flag, output), (what, path) in itertools.product(outputs.items(), protected.items()):
        if output and path and is_same_file(output, path):
            raise UserError(f"{flag} {output} would overwrite {what}; name another file.")
    if flags.animation and is_same_file(flags.animation, flags.output):
        raise UserError(f"--output and --animation are both {flags.output}; name two files.")


def is_grid(output: Path) -> bool:
    return bool(output.suffix) and not output.is_dir()


def next_number(folder: Path) -> int:
    taken = [int(path.stem) for path in folder.glob("*.png") if path.stem.isdecimal()]
    return max(taken, default=-1) + 1


class Animation:
    """A callback that keeps every step's pictures, from all batches."""

    def __init__(self) -> None:
        self.frames: dict[int, list[Image.Image]] = {}

    def __call__(self, pipe: MMDiTPipeline, step: int, timestep: Tensor, tensors: dict[str, Tensor]) -> None:
        images = decode_latents(pipe.vae, tensors["latents"])
        self.frames.setdefault(step, []).extend(to_pil(pipe.pixel_format.from_signed(images), pipe.pixel_format))

    def save(self, path: Path, columns: int) -> None:
        first, *rest = (grid(frame, columns) for frame in self.frames.values())
        milliseconds = [100] * len(rest) + [1500]
        path.parent.mkdir(parents=True, exist_ok=True)
        first.save(path, save_all=True, append_images=rest, duration=milliseconds, loop=0)


def draw(
    pipe: MMDiTPipeline,
    upsampler: MMDiTPipeline | None,
    conditions: list[str],
    noise: list[Generator],
    options: CallArguments,
) -> list[Image.Image]:
    shared: CallArguments = {"generator": noise, "output_type": "pt"}
    images = pipe(**call_arguments(pipe, conditions), **options, **shared).images
    if upsampler:
        images = upsampler(**call_arguments(upsampler, conditions, control=images), **shared).images
    return to_pil(images, pipe.pixel_format)


def save_grid(pictures: list[Image.Image], columns: int, path: Path) -> None:
    sheet = grid(pictures, columns) if len(pictures) > 1 else pictures[0]
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path)


def save_numbered(pictures: list[Image.Image], numbers: range, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, picture in zip(numbers, pictures, strict=True):
        with (folder / f"{number:05}.png").open("xb") as file:  # another process may be writing here too
            picture.save(file, "png")


def run(flags: SampleFlags) -> None:
    pipe = open_pipeline(flags.pipeline, flags.device)
    if flags.lora:
        require("peft", "lora")
        pipe.load_lora_weights(flags.lora, allow_other_base=flags.allow_other_base)
    check_outputs(flags, pipe)
    options = call_options(pipe, flags)
    size = (options["height"], options["width"])
    upsampler = None
    if flags.upsampler:
        upsampler = open_pipeline(flags.upsampler, flags.device)
        check_upsampler(upsampler, pipe, size)
        size = upsampler.output_size()
    animation = Animation()
    if flags.animation:
        options["callback_on_step_end"] = animation

    distinct = chosen_conditions(pipe, flags)
    repeats = flags.num_images_per_prompt or default_repeats(pipe, distinct)
    count = len(distinct) * repeats
    as_grid = is_grid(flags.output)
    if (as_grid or flags.animation) and count * math.prod(size) > MOST_GRID_PIXELS:
        raise UserError(f"{count:,} pictures are too many for a grid or an animation; give --output a folder.")
    first = 0 if as_grid else next_number(flags.output)  # a picture's number decides its noise
    numbers = range(first, first + count)

    kept = []
    batch_size = flags.batch_size or default_batch_size(pipe)
    for start in tqdm(range(0, count, batch_size), "Sampling", leave=False, delay=1):
        part = numbers[start : start + batch_size]
        conditions = [distinct[(number - first) // repeats] for number in part]
        with mixed_precision(pipe, flags):
            pictures = draw(pipe, upsampler, conditions, generators(flags.seed, part), options)
        if as_grid:
            kept += pictures
        else:
            save_numbered(pictures, part, flags.output)

    has_row_for_each = follows(pipe) and 2 < repeats <= 32
    columns = repeats if has_row_for_each else math.ceil(math.sqrt(count))
    if as_grid:
        save_grid(kept, columns, flags.output)
    print(f"Wrote {count} images to {flags.output}")
    if flags.animation:
        animation.save(flags.animation, columns)
        print(f"Wrote {flags.animation}")
