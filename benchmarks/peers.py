"""The peers, in a plain accelerate loop: diffusers' SD3 and U-Net classes, or the article's script.

All get their images as a tensor in memory, so that no data loader holds them back.
"""

import argparse
import contextlib
import json
import math
import time
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from harness import import_file
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from mmdit_diffusers.cores import physical_cores

NULL_LABEL = 1000
CALLS = 20  # of the model for each picture, as at our defaults
ARTICLE_STEPS = 100


class Stock(nn.Module):
    """SD3Transformer2DModel, with a class in place of text: as tokens, and as the pooled vector."""

    def __init__(
        self, size: int, channels: int, width: int, depth: int, patch: int, head: int = 32, tokens: int = 2
    ) -> None:
        from diffusers import SD3Transformer2DModel

        super().__init__()
        self.tokens = nn.Embedding(NULL_LABEL + 1, tokens * width)
        self.pooled = nn.Embedding(NULL_LABEL + 1, width)
        self.net = SD3Transformer2DModel(
            size, patch, channels, depth, head, width // head, width, width, width, channels, size // patch
        )

    def forward(self, x: Tensor, sigma: Tensor, labels: Tensor) -> Tensor:
        text = self.tokens(labels).view(len(x), -1, self.pooled.embedding_dim)
        # On a CPU, torch's fused attention has a slow backward pass in bf16; without it the peer is 1.5x faster.
        slow = x.is_cpu and torch.is_grad_enabled() and torch.is_autocast_enabled("cpu")
        with sdpa_kernel(SDPBackend.MATH) if slow else contextlib.nullcontext():
            return self.net(x, text, self.pooled(labels), 1000 * sigma).sample


class UNet(nn.Module):
    """UNet2DModel, on pixels that are folded 2 x 2, which lets it see four times as many images."""

    def __init__(self, channels: int, *widths: int) -> None:
        from diffusers import UNet2DModel

        super().__init__()
        self.net = UNet2DModel(
            in_channels=4 * channels,
            out_channels=4 * channels,
            block_out_channels=widths,
            down_block_types=["DownBlock2D"] * len(widths),
            up_block_types=["UpBlock2D"] * len(widths),
            layers_per_block=1,
            norm_num_groups=8,
            attention_head_dim=32,
            num_class_embeds=NULL_LABEL + 1,
        )

    def forward(self, x: Tensor, sigma: Tensor, labels: Tensor) -> Tensor:
        return F.pixel_shuffle(self.net(F.pixel_unshuffle(x, 2), 1000 * sigma, labels).sample, 2)


class Article(nn.Module):
    def __init__(self, script: Path, size: int, channels: int) -> None:
        super().__init__()
        self.net = import_file(script).MMDiT(image_size=size, in_channels=channels)

    def forward(self, x: Tensor, sigma: Tensor, labels: Tensor) -> Tensor:
        return -self.net(x, 1 - sigma, labels)


class WithAdamW:
    def __init__(self, model: nn.Module, args: argparse.Namespace, accelerator: Accelerator) -> None:
        options = {} if args.article else {"betas": (0.9, 0.95), "fused": True}
        self.optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters(), **options))
        self.model = model
        self.accelerator = accelerator

    def step(self, loss: Tensor, index: int, learning_rate: float) -> None:
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.zero_grad()
        self.accelerator.backward(loss)
        self.accelerator.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()


class WithMuon:
    """Our own optimizer, since torch's Muon takes no convolutions."""

    def __init__(self, model: nn.Module) -> None:
        from mmdit_diffusers.engine.optimizer import Optimizer
        from mmdit_diffusers.recipe.defaults import ADAMW, EMA_POWER, MUON
        from mmdit_diffusers.recipe.schema import Optimization

        self.optimizer = Optimizer(model, Optimization(ADAMW, MUON, 1.0, EMA_POWER, ema_decay=None))

    def step(self, loss: Tensor, index: int, learning_rate: float) -> None:
        self.optimizer.drop_gradients()
        loss.backward()
        self.optimizer.prepare(index, learning_rate)
        self.optimizer.step()


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--arrays", type=Path, required=True, help="an npz of images, labels and the labels to draw")
    parser.add_argument("--article", type=Path, help="train the article's script, as written")
    parser.add_argument("--unet", type=int, nargs="+", help="train a U-Net of these widths, with Muon")
    parser.add_argument("--minutes", type=float, default=math.inf)
    parser.add_argument("--epochs", type=float, default=math.inf)
    parser.add_argument("--shape", type=int, nargs="+", default=[96, 4, 4], help="width, depth, patch[, head, tokens]")
    parser.add_argument("--learning_rate", type=float, default=4e-3)
    parser.add_argument("--guidance", type=float, nargs="+", default=[1], help="draw once at each of these scales")
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--precision", default="no")
    parser.add_argument("--compile", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def build(args: argparse.Namespace, channels: int, size: int) -> nn.Module:
    if args.article:
        return Article(args.article, size, channels)
    if args.unet:
        return UNet(channels, *args.unet)
    return Stock(size, channels, *args.shape)


def fit(
    model: nn.Module, images: Tensor, labels: Tensor, args: argparse.Namespace, accelerator: Accelerator, started: float
) -> list[float]:
    """Returns the time at which each step ended."""
    device = accelerator.device
    optimizer = WithMuon(model) if args.unet else WithAdamW(model, args, accelerator)
    forward = torch.compile(model) if args.compile else model
    most_steps = args.epochs * len(images) / args.batch_size
    times: list[float] = []
    while (share := max((time.time() - started) / (60 * args.minutes), len(times) / most_steps)) < 1 or len(times) < 8:
        rows = torch.randint(len(images), (args.batch_size,), device=device)
        data = images[rows] / 127.5 - 1
        noise = torch.randn_like(data)
        if args.article:
            learning_rate = 1e-4
            sigma = torch.rand(len(data), device=device)
            asked = labels[rows]
        else:  # warm-up and annealing help them, as they help us
            learning_rate = args.learning_rate * max(0, min((len(times) + 1) / 50, 1, (1 - share) / 0.7))
            sigma = torch.randn(len(data), device=device).sigmoid()
            asked = labels[rows].masked_fill(torch.rand(len(data), device=device) < 0.1, NULL_LABEL)
        loss = F.mse_loss(forward(data.lerp(noise, sigma.view(-1, 1, 1, 1)), sigma, asked), noise - data)
        optimizer.step(loss, len(times), learning_rate)
        times.append(time.time())
    if device.type == "cuda":  # the last steps may still be queued
        torch.cuda.synchronize()
        times[-1] = time.time()
    return times


@torch.no_grad()
def draw(model: nn.Module, labels: Tensor, shape: torch.Size, guidance: float) -> np.ndarray:
    """In second-order Euler steps like ours, or the article's model in its own way."""
    is_article = isinstance(model, Article)
    steps = ARTICLE_STEPS if is_article else CALLS // (1 if guidance == 1 else 2)
    x = torch.randn(len(labels), *shape, device=labels.device)
    previous = None
    for step in range(steps):
        sigma = torch.full((len(x),), 1 - step / steps, device=x.device)
        velocity = model(x, sigma, labels)
        if guidance != 1:
            velocity = model(x, sigma, torch.full_like(labels, NULL_LABEL)).lerp(velocity, guidance)
        direction = velocity if previous is None or is_article else velocity + (velocity - previous) / 2
        x = x - direction / steps
        previous = velocity
    return ((x.clamp(-1, 1) + 1) * 127.5).round().byte().permute(0, 2, 3, 1).cpu().numpy()


def main() -> None:
    args = parse()
    started = psutil.Process().parent().create_time()
    torch.set_num_threads(physical_cores())
    torch.manual_seed(args.seed)
    accelerator = Accelerator(mixed_precision="no" if args.article else args.precision)
    arrays = np.load(args.arrays)
    images, labels, asked = (torch.from_numpy(arrays[name]).to(accelerator.device) for name in arrays)
    images = images.permute(0, 3, 1, 2)
    model = accelerator.prepare(build(args, *images.shape[1:3]).to(accelerator.device))
    times = fit(model, images, labels, args, accelerator, started)

    args.output_dir.mkdir(parents=True)
    for guidance in args.guidance if len(asked) else []:
        samples = [draw(model, part, images.shape[1:], guidance) for part in asked.split(100)]
        np.save(args.output_dir / f"samples-{guidance:g}.npy", np.concatenate(samples))
    half = len(times) // 2  # the second half, so that compiling is left out of the rate
    rate = args.batch_size * (len(times) - 1 - half) / (times[-1] - times[half])
    result = {"steps": len(times), "seconds": times[-1] - started, "images/s": rate}
    (args.output_dir / "run.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
