"""Does text bind? Trains an MMDiT and a pooled-vector DiT on "a red three left of a blue seven", for equal time."""

import argparse
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from harness import import_file, progress_of, report, train
from scoring import DEVICE

from mmdit_diffusers import hardware
from mmdit_diffusers.cli.loading import open_pipeline
from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.cores import physical_cores
from mmdit_diffusers.data.load import load
from mmdit_diffusers.pictures import grid
from mmdit_diffusers.pipeline_mmdit import to_pil

COLOURS = ["red", "green", "blue"]  # one channel each
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
# Left colour, left digit, right colour, right digit. A tenth of the digit pairs never appear, in either order.
SCENES = np.array(list(itertools.product(range(3), range(10), range(3), range(10))))
HELD_OUT = (SCENES[:, 1] + SCENES[:, 3]) % 10 == 7
REPEATS = 4


def caption(scene: np.ndarray) -> str:
    return f"a {COLOURS[scene[0]]} {NAMES[scene[1]]} left of a {COLOURS[scene[2]]} {NAMES[scene[3]]}"


def compose(data: Path | None, count: int, path: Path) -> None:
    digits, rng = load(data, DataConfig()), np.random.default_rng(0)
    pixels, pools = digits.images[..., 0], [np.flatnonzero(digits.conditions == digit) for digit in range(10)]
    scenes, images = rng.choice(SCENES[~HELD_OUT], count), np.zeros((count, 28, 56, 3), np.uint8)
    for image, scene in zip(images, scenes, strict=True):
        for side in (0, 1):
            image[:, 28 * side : 28 * side + 28, scene[2 * side]] = pixels[rng.choice(pools[scene[2 * side + 1]])]
    np.savez(path, images=images, captions=list(map(caption, scenes)))


def share_right(images: torch.Tensor, scenes: np.ndarray, classifier: torch.nn.Module) -> float:
    """The share of pictures with both digits and both colours as asked."""
    seen = []
    for half in images.chunk(2, dim=3):
        seen += [half.sum((2, 3)).argmax(1), classifier(half.amax(1, keepdim=True) * 2 - 1).argmax(1)]
    return (torch.stack(seen, 1) == torch.from_numpy(scenes)).all(1).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="MNIST; default: the bundled digits")
    parser.add_argument("--judge", type=Path, required=True, help="a script whose Judge().net reads digits")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--steps", type=int, help="a budget in steps, in place of the minutes")
    parser.add_argument("--text_encoder", default="google-t5/t5-small")
    parser.add_argument("--models", nargs="+", choices=["MMDiT", "DiT"], default=["MMDiT", "DiT"])
    parser.add_argument("--output_dir", type=Path, default=Path("runs/benchmarks"))
    args, rest = parser.parse_known_args()
    args.output_dir.mkdir(parents=True, exist_ok=True)
    compose(args.data, 40_000, pairs := args.output_dir / "pairs.npz")
    load(pairs, DataConfig())
    folders = {name: args.output_dir / f"binding-{name.lower()}" for name in args.models}

    def fit(name: str) -> None:
        flags = {
            "text_encoder": args.text_encoder,
            "dual_stream": name == "MMDiT",
            "max_train_minutes": None if args.steps else args.minutes,
            "max_train_steps": args.steps,
        }
        train(folders[name], *rest, train_data_dir=pairs, num_threads=max(1, physical_cores() // 2), **flags)

    with ThreadPoolExecutor(2) as pool:  # side by side, each on half of the cores
        list(pool.map(fit, folders))

    classifier, rng, rows = import_file(args.judge).Judge().net, np.random.default_rng(1), []
    tests = {  # as many prompts as are held out, and REPEATS pictures of each
        "seen pairings": rng.choice(SCENES[~HELD_OUT], HELD_OUT.sum(), replace=False),
        "held-out pairings": rng.permutation(SCENES[HELD_OUT]),
    }
    for name, folder in folders.items():
        pipe, generator = open_pipeline(str(folder), DEVICE), torch.Generator().manual_seed(0)
        rows.append({"model": name, "training steps": progress_of(folder)["step"]})
        for title, scenes in tests.items():
            with hardware.autocast(DEVICE, hardware.choose_precision(DEVICE)):
                prompts = (list(map(caption, part)) for part in np.split(scenes, 10))
                call = {"num_images_per_prompt": REPEATS, "generator": generator, "output_type": "pt"}
                images = torch.cat([pipe(part, **call).images.cpu() for part in prompts])
            rows[-1][title] = share_right(images, scenes.repeat(REPEATS, axis=0), classifier)
        grid(to_pil(images[::REPEATS][:24]), 6).save(folder.with_suffix(".png"))
    report(rows, args.output_dir, "binding")


if __name__ == "__main__":
    main()
