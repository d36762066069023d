"""Does a LoRA learn a subject from 20 pictures? A small SD3 is first taught plain shapes, and then shown a face.

The adapter trains at its defaults. All pictures are drawn by diffusers' own pipeline, from what `mmdit export` wrote.
A picture counts as right if, among new drawings of all the kinds, the nearest is of the kind that was asked for.
"""

import argparse
import itertools
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from harness import report
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from mmdit_diffusers import MMDiTPipeline, train
from mmdit_diffusers.export import export
from mmdit_diffusers.pictures import grid

SIDE = 64
SHAPES = [f"a {colour} {shape}" for colour, shape in itertools.product(["red", "blue", "yellow"], ["disc", "square"])]
SUBJECT = "a sks face"
TOKENS = 4  # of each encoder


def picture(prompt: str, rng: np.random.Generator) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), "white")
    pen = ImageDraw.Draw(image)
    x, y = rng.uniform(27, 37, 2)
    radius = rng.uniform(20, 26)

    def box(across: float, down: float, size: float) -> list[float]:
        centre = np.array([x + across * radius, y + down * radius])
        return [*(centre - size * radius), *(centre + size * radius)]

    if prompt == SUBJECT:
        pen.ellipse(box(0, 0, 1), "yellow")
        pen.chord(box(0, 0.1, 0.65), 0, 180, "red")
        for across in (-0.4, 0.4):
            pen.ellipse(box(across, -0.35, 0.22), "blue")
    else:
        _, colour, shape = prompt.split()
        (pen.ellipse if shape == "disc" else pen.rectangle)(box(0, 0, 1), colour)
    return image


def write_pictures(folder: Path, prompts: list[str], captioned: bool) -> Path:
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for index, prompt in enumerate(prompts):
        picture(prompt, rng).save(folder / f"{index}.png")
        if captioned:
            (folder / f"{index}.txt").write_text(prompt)
    return folder


def random_clip() -> tuple[torch.nn.Module, object]:
    words = ["<pad>", "</s>", *sorted({word for prompt in [*SHAPES, SUBJECT] for word in prompt.split()})]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", model_max_length=TOKENS
    )
    sizes = {"hidden_size": 16, "projection_dim": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(
        **sizes, num_hidden_layers=2, vocab_size=len(words), bos_token_id=0, eos_token_id=1, initializer_factor=3.0
    )
    return transformers.CLIPTextModelWithProjection(config), tokenizer


def random_sd3(vae_name: str) -> diffusers.StableDiffusion3Pipeline:
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKL.from_pretrained(vae_name, shift_factor=0.0)
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=SIDE // 8,
        in_channels=4,
        out_channels=4,
        num_layers=3,
        num_attention_heads=3,
        attention_head_dim=32,
        caption_projection_dim=96,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        pos_embed_max_size=8,
        qk_norm="rms_norm",
        dual_attention_layers=(0,),
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=1.0)
    return diffusers.StableDiffusion3Pipeline(transformer, scheduler, vae, *random_clip(), *random_clip(), None, None)


def share_right(images: list[Image.Image], prompts: list[str]) -> float:
    def as_rows(pictures: list[Image.Image]) -> torch.Tensor:
        return torch.tensor(np.stack(pictures)).flatten(1).float()

    rng = np.random.default_rng(1)
    kinds = 200 * [*SHAPES, SUBJECT]
    nearest = torch.cdist(as_rows(images), as_rows([picture(kind, rng) for kind in kinds])).argmin(1)
    return float(np.mean([kinds[index] == prompt for index, prompt in zip(nearest, prompts, strict=True)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/benchmarks/sd3-subject"))
    parser.add_argument("--vae", default="stabilityai/sd-vae-ft-mse")
    parser.add_argument("--base_steps", type=int, default=800)
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    out = args.output_dir
    stock = random_sd3(args.vae)
    stock.save_pretrained(out / "stock")
    start = MMDiTPipeline.from_pretrained(out / "stock", max_sequence_length=TOKENS, guidance_scale=2.0)
    start.save_pretrained(out / "start")

    def fit(name: str, base: str, steps: int, **flags: object) -> None:
        quiet = {"previews": False, "max_train_steps": steps, "checkpointing_steps": steps}
        train(pretrained_model_name_or_path=str(out / base), output_dir=out / name, **quiet, **flags)
        export(out / name, out / f"{name}-exported")

    shapes = write_pictures(out / "shapes", 16 * SHAPES, captioned=True)
    fit("base", "start", args.base_steps, train_data_dir=shapes, learning_rate=3e-3, train_batch_size=16)
    faces = write_pictures(out / "faces", 20 * [SUBJECT], captioned=False)
    fit("adapter", "base", args.steps, train_data_dir=faces, instance_prompt=SUBJECT, rank=16)

    stock.transformer = diffusers.SD3Transformer2DModel.from_pretrained(out / "base-exported")
    prompts = [*SHAPES, *12 * [SUBJECT]]
    rows, shown = [], []
    for name in ("base", "with the adapter"):
        if name != "base":
            stock.load_lora_weights(out / "adapter-exported")
        generator = torch.Generator().manual_seed(0)
        images = stock(prompts, guidance_scale=2.0, max_sequence_length=TOKENS, generator=generator).images
        rows.append({"model": name, "shapes right": share_right(images[: len(SHAPES)], SHAPES)})
        rows[-1]["subject right"] = share_right(images[len(SHAPES) :], prompts[len(SHAPES) :])
        shown += images
    grid(shown, len(prompts)).save(out / "subject.png")
    report(rows, out, "sd3-subject")


if __name__ == "__main__":
    main()
