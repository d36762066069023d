"""A LoRA step at SD3.5 Medium's width, beside a plain loop of diffusers and peft, after their DreamBooth example.

The weights are random, and the text encoders tiny: with one prompt for all pictures, neither side encodes text in a
step. The autoencoder has SD3's real size. Both adapt all attention projections.
Each side runs in a process of its own. On a CPU the times are CPU seconds.
"""

import argparse
import json
import statistics
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import diffusers
import numpy as np
import peft
import psutil
import torch
import transformers
from harness import report, run
from PIL import Image

from mmdit_diffusers import hardware
from mmdit_diffusers.cli import main as mmdit
from mmdit_diffusers.engine.step import Step

PROMPT = "a photo of sks dog"
RANK = 16
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PRECISION = hardware.choose_precision(DEVICE)


class Meter:
    """Times steps, and follows the memory while they run. The first step warms up."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.peak = 0

    def read_clock(self) -> float:
        if DEVICE.type == "cpu":
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    def follow_memory(self, done: threading.Event) -> None:
        """On a CPU: the process's own, and those of the transformer's weights that are mapped from their file."""
        if DEVICE.type == "cuda":
            done.wait()
            self.peak = torch.cuda.max_memory_allocated()
            return
        process = psutil.Process()
        own = 0
        while not done.wait(0.02):
            memory = process.memory_info()
            own = max(own, memory.rss - memory.shared)
        mapped = sum(part.rss for part in process.memory_maps() if Path(part.path).parent.name == "transformer")
        self.peak = max(self.peak, own + mapped)

    def time(self, step: Callable[[], object]) -> None:
        done = threading.Event()
        follower = threading.Thread(target=self.follow_memory, args=[done])
        follower.start()
        start = self.read_clock()
        try:
            step()
            self.seconds.append(self.read_clock() - start)
        finally:
            done.set()
            follower.join()

    def result(self) -> dict[str, float]:
        return {"s a step": statistics.median(self.seconds[1:] or self.seconds), "peak MB": self.peak / 1e6}


def text_encoder(width: int) -> tuple[torch.nn.Module, object]:
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.CLIPTextConfig(**sizes, num_attention_heads=4, vocab_size=32, bos_token_id=0, eos_token_id=1)
    words = ["<|startoftext|>", "<|endoftext|>", *"abcdefghijklmnopqrstuvwxyz"]
    tokenizer = transformers.CLIPTokenizer({word: index for index, word in enumerate(words)}, [], model_max_length=77)
    return transformers.CLIPTextModelWithProjection(config), tokenizer


def write_inputs(args: argparse.Namespace) -> None:
    """As in SD3.5 Medium, the first 13 blocks of 24 have a second attention."""
    torch.manual_seed(0)
    transformer = diffusers.SD3Transformer2DModel(
        num_layers=args.blocks,
        num_attention_heads=24,
        caption_projection_dim=1536,
        pos_embed_max_size=96,
        qk_norm="rms_norm",
        dual_attention_layers=tuple(range(round(args.blocks * 13 / 24))),
    )
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512],
        layers_per_block=2,
        latent_channels=16,
        shift_factor=0.0609,
        scaling_factor=1.5305,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    encoders = (*text_encoder(768), *text_encoder(1280), None, None)
    diffusers.StableDiffusion3Pipeline(transformer, scheduler, vae, *encoders).save_pretrained(args.output_dir / "sd3")
    (args.output_dir / "photos").mkdir()
    for index in range(args.batch_size):
        pixels = np.random.default_rng(index).integers(256, size=(args.resolution, args.resolution, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(args.output_dir / "photos" / f"{index}.png")
        (args.output_dir / "photos" / f"{index}.txt").write_text(PROMPT)


def plain_loop(args: argparse.Namespace) -> dict[str, dict[str, float]]:
    dtype = hardware.DTYPES[PRECISION]
    pipe = diffusers.StableDiffusion3Pipeline.from_pretrained(
        args.output_dir / "sd3", text_encoder_3=None, tokenizer_3=None, dtype=dtype
    ).to(DEVICE)
    model = pipe.transformer.requires_grad_(False)
    vae = pipe.vae.float().requires_grad_(False)
    model.add_adapter(peft.LoraConfig(r=RANK, lora_alpha=RANK, init_lora_weights="gaussian", target_modules=ATTENTION))
    if PRECISION == "fp16":
        diffusers.training_utils.cast_training_params(model)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-4, weight_decay=1e-4)
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=PRECISION == "fp16")
    with torch.no_grad():
        text, _, pooled, _ = pipe.encode_prompt(
            [PROMPT] * args.batch_size, None, None, do_classifier_free_guidance=False
        )
    pictures = [Image.open(path) for path in sorted((args.output_dir / "photos").glob("*.png"))]
    pixels = pipe.image_processor.preprocess(pictures).to(DEVICE)
    sigmas = pipe.scheduler.sigmas.to(DEVICE)
    del pipe
    posteriors = []

    def step(encodes: bool) -> None:
        if encodes:
            posteriors[:] = [vae.encode(pixels).latent_dist]
        latents = ((posteriors[0].sample() - vae.config.shift_factor) * vae.config.scaling_factor).to(dtype)
        sigma = sigmas[(1000 * torch.randn(len(latents)).sigmoid()).long()].view(-1, 1, 1, 1)
        noisy = torch.lerp(latents, torch.randn_like(latents), sigma.to(dtype))
        with hardware.autocast(DEVICE, PRECISION):
            velocity = model(noisy, text, pooled, 1000 * sigma.flatten()).sample
        loss = ((noisy - sigma * velocity).float() - latents.float()).square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        loss.item()

    encoding, cached = Meter(), Meter()
    for _ in range(args.encoding_steps):
        encoding.time(lambda: step(encodes=True))
    config = vae.config
    vae = argparse.Namespace(config=config)  # with cached latents, the example deletes it
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    for _ in range(args.steps):
        cached.time(lambda: step(encodes=False))
    return {"diffusers, encoding every step": encoding.result(), "diffusers, cached": cached.result()}


def our_loop(args: argparse.Namespace) -> dict[str, dict[str, float]]:
    """The real command, ended before it would sample and save."""
    meter = Meter()
    take_step = Step.__call__

    def timed(*arguments: object) -> None:
        meter.time(lambda: take_step(*arguments))
        if len(meter.seconds) == args.steps:
            raise StopIteration

    Step.__call__ = timed
    flags = {
        "pretrained_model_name_or_path": args.output_dir / "sd3",
        "train_data_dir": args.output_dir / "photos",
        "output_dir": args.output_dir / "run",
        "rank": RANK,
        "resolution": args.resolution,
        "train_batch_size": args.batch_size,
        "gradient_checkpointing": False,
        "max_train_steps": 1000,
        "checkpointing_steps": 1000,
    }
    try:
        mmdit(["train", *(f"--{name}={value}" for name, value in flags.items())])
    except StopIteration:
        return {"mmdit train": meter.result()}
    raise AssertionError("The run ended before its steps were timed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/benchmarks/sd3-speed"))
    parser.add_argument("--blocks", type=int, default=24)
    parser.add_argument("--resolution", type=int, default=512)
    parser.add_argument("--batch_size", type=int, default=1)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--encoding_steps", type=int, default=4)
    parser.add_argument("--side", choices=["plain", "ours"], help="run only this one, in this process")
    args = parser.parse_args()
    if not (args.output_dir / "sd3").exists():
        write_inputs(args)
    if args.side:
        results = plain_loop(args) if args.side == "plain" else our_loop(args)
        print(json.dumps(results))
        return
    results = {}
    for side in ("plain", "ours"):
        output = run(__file__, *sys.argv[1:], "--side", side, log=args.output_dir / f"{side}.log").output
        results |= json.loads(output[output.rindex('\n{"') :].splitlines()[1])
    ours = results["mmdit train"]["s a step"]
    rows = [{"loop": name, **row, "our speed over its": row["s a step"] / ours} for name, row in results.items()]
    report(rows, args.output_dir, "sd3-speed")


if __name__ == "__main__":
    main()
