"""The peers, in a plain accelerate loop: diffusers' SD3 class with SD3's recipe, or the article's script.

Both get their images as a tensor in memory, so that no data loader holds them back.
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


class Stock(nn.Module):
    """SD3Transformer2DModel, with a class in place of text: as tokens, and as the pooled vector."""

    def __init__(
        self, size: int, channels: int, width: int, depth: int, patch: int, head: int = 32, tokens: int = 2
    ) -> None:
        from diffusers import SD3Transformer2DModel

        super().__init__()
        self.tokens, self.pooled = nn.Embedding(1000, tokens * width), nn.Embedding(1000, width)
        self.net = SD3Transformer2DModel(
            size, patch, channels, depth, head, width // head, width, width, width, channels, size // patch
        )

    def forward(self, x: Tensor, sigma: Tensor, labels: Tensor) -> Tensor:
        text = self.tokens(labels).view(len(x), -1, self.pooled.embedding_dim)
        # On a CPU, torch's fused attention has a slow backward pass in bf16; without it the peer is 1.5x faster.
        slow = x.is_cpu and torch.is_grad_enabled() and torch.is_autocast_enabled("cpu")
        with sdpa_kernel(SDPBackend.MATH) if slow else contextlib.nullcontext():
            return self.net(x, text, self.pooled(labels), 1000 * sigma).sample


class Article(nn.Module):
    def __init__(self, script: Path, size: int, channels: int) -> None:
        super().__init__()
        self.net = import_file(script).MMDiT(image_size=size, in_channels=channels)

    def forward(self, x: Tensor, sigma: Tensor, labels: Tensor) -> Tensor:
        return -self.net(x, 1 - sigma, labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--arrays", type=Path, required=True, help="an npz of images, labels and the labels to draw")
    parser.add_argument("--article", type=Path, help="train the article's script, as written, instead")
    parser.add_argument("--minutes", type=float, default=math.inf)
    parser.add_argument("--epochs", type=float, default=math.inf)
    parser.add_argument("--shape", type=int, nargs="+", default=[96, 4, 4], help="width, depth, patch[, head, tokens]")
    parser.add_argument("--learning_rate", type=float, default=4e-3)
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--precision", default="no")
    parser.add_argument("--compile", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    started = psutil.Process().parent().create_time()
    torch.set_num_threads(physical_cores())
    torch.manual_seed(args.seed)
    accelerator = Accelerator(mixed_precision="no" if args.article else args.precision)
    arrays, device = np.load(args.arrays), accelerator.device
    images, labels, asked = (torch.from_numpy(arrays[name]).to(device) for name in ("images", "labels", "asked"))
    images = images.permute(0, 3, 1, 2)
    _, channels, size, _ = images.shape

    model = Article(args.article, size, channels) if args.article else Stock(size, channels, *args.shape)
    options = {"lr": 1e-4} if args.article else {"lr": args.learning_rate, "betas": (0.9, 0.95), "fused": True}
    model = model.to(device)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), **options))
    forward, times = torch.compile(model) if args.compile else model, []
    most_steps = args.epochs * len(images) / args.batch_size
    while (share := max((time.time() - started) / (60 * args.minutes), len(times) / most_steps)) < 1 or len(times) < 8:
        if not args.article:  # warm-up and annealing help it, as they help us
            optimizer.param_groups[0]["lr"] = args.learning_rate * max(
                0, min((len(times) + 1) / 50, 1, (1 - share) / 0.7)
            )
        rows = torch.randint(len(images), (args.batch_size,), device=device)
        data = images[rows] / 127.5 - 1
        noise = torch.randn_like(data)
        sigma = (
            torch.rand(len(data), device=device) if args.article else torch.randn(len(data), device=device).sigmoid()
        )
        loss = F.mse_loss(forward(data.lerp(noise, sigma.view(-1, 1, 1, 1)), sigma, labels[rows]), noise - data)
        optimizer.zero_grad()
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        times.append(time.time())
    if device.type == "cuda":  # the last steps may still be queued
        torch.cuda.synchronize()
        times[-1] = time.time()

    drawn, steps = [], 100 if args.article else 16
    with torch.no_grad():
        for part in asked.split(100) if len(asked) else []:
            x = torch.randn(len(part), *images.shape[1:], device=device)
            for step in range(steps):
                x = x - model(x, torch.full((len(x),), 1 - step / steps, device=device), part) / steps
            drawn.append(((x.clamp(-1, 1) + 1) * 127.5).round().byte().permute(0, 2, 3, 1).cpu().numpy())
    args.output_dir.mkdir(parents=True)
    np.save(args.output_dir / "samples.npy", np.concatenate(drawn) if drawn else np.zeros(0))
    half = len(times) // 2  # the second half, so that compiling is left out of the rate
    rate = args.batch_size * (len(times) - 1 - half) / (times[-1] - times[half])
    (args.output_dir / "run.json").write_text(
        json.dumps({"steps": len(times), "seconds": times[-1] - started, "images/s": rate})
    )


if __name__ == "__main__":
    main()
