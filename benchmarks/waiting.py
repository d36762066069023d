"""What else users wait for: each command from its start to its exit, on a small and a large input."""

import argparse
import itertools
import os
import re
import resource
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import ROOT, import_file, report, run, words
from PIL import Image

COLOURS = ("red", "green", "blue")
TRAINING_STEPS = 50
MMDIT = ("-c", "from mmdit_diffusers.cli import main; main()")
DIGITS = ROOT / "pretrained" / "mnist"
TRAIN_IN_PYTHON = """
import sys, numpy as np
from mmdit_diffusers import train
images = np.random.default_rng(0).integers(0, 256, (int(sys.argv[1]), 32, 32, 3), np.uint8)
train(data=images, max_train_steps=1, previews=False, output_dir=sys.argv[2])
"""


def write_photos(folder: Path, count: int, side: int) -> Path:
    """Smooth random JPEGs, each with its own caption."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for index, colour in zip(range(count), itertools.cycle(COLOURS)):
        picture = Image.fromarray(rng.integers(0, 256, (8, 8, 3), dtype=np.uint8))
        picture.resize((side, side), Image.Resampling.BICUBIC).save(folder / f"{index}.jpg")
        (folder / f"{index}.txt").write_text(f"a {colour} cloud, number {index} of a long and quiet series")
    return folder


def write_sd3(folder: Path, layers: int, heads: int) -> Path:
    """With random weights."""
    from diffusers import SD3Transformer2DModel

    shape = {"num_layers": layers, "num_attention_heads": heads, "caption_projection_dim": 64 * heads}
    SD3Transformer2DModel(sample_size=16, pos_embed_max_size=16, **shape).save_pretrained(folder)
    return folder


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class Stopwatch:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.folder = args.output_dir / "waiting"
        self.rows: list[dict[str, object]] = []
        os.environ["MMDIT_CACHE"] = str(self.folder / "cache")  # cold at the start

    def python(self, what: str, *arguments: object) -> None:
        before = cpu_seconds_of_children()
        usage = run(*arguments, log=self.folder / f"{len(self.rows)}.log")
        cpu = cpu_seconds_of_children() - before
        self.rows.append({"what": what, "seconds": usage.seconds, "CPU seconds": cpu, "peak MB": max(usage.memory)})
        if forecast := re.search(r"This will take about ([^,]+)", usage.output):
            self.rows[-1]["forecast"] = forecast[1]

    def command(self, what: str, *command: object, **flags: object) -> None:
        self.python(what, *MMDIT, *command, *words(**flags))

    def train(self, what: str, steps: int, **flags: object) -> Path:
        output = self.folder / f"run-{len(self.rows)}"
        self.command(what, "train", output_dir=output, max_train_steps=steps, previews=False, **flags)
        return output

    def photos(self, count: int) -> Path:
        folder = self.folder / f"photos-{count}"
        return folder if folder.exists() else write_photos(folder, count, 64 if count <= 100 else 256)


def inspecting(watch: Stopwatch) -> None:
    watch.command("--help", "--help")
    for count in (100, 5000):
        watch.command(f"inspect {count:,} JPEGs", "inspect", watch.photos(count))


def training(watch: Stopwatch) -> None:
    watch.train("train, one step, --data", 1, train_data_dir=watch.args.data)
    for count in (100, 50_000):
        output = watch.folder / f"in-python-{count}"
        watch.python(f"train(), one step, an array of {count:,}", "-c", TRAIN_IN_PYTHON, count, output)


def encoding(watch: Stopwatch) -> None:
    vae = watch.train("train a VAE, one step, 100 JPEGs", 1, train_data_dir=watch.photos(100), objective="vae")
    flags = {"text_encoder": watch.args.text_encoder, "vae": vae, "preset": "micro", "resolution": 64}
    for count in (100, 5000):
        flags["train_data_dir"] = watch.photos(count)
        watch.train(f"train with text and latents, one step, {count:,} JPEGs", 1, **flags)
    watch.train("the same, cached", 1, **flags)
    watch.train(f"the same, {TRAINING_STEPS} more steps", 1 + TRAINING_STEPS, **flags)


def drawing(watch: Stopwatch) -> None:
    folder = watch.folder
    for count in (1, 1000):
        flags = {"class_labels": 7, "num_images": count, "output": folder / f"drawn-{count}"}
        watch.command(f"sample {count:,}", "sample", DIGITS, **flags)
    morph = {"morph": 12, "output": folder / "morph.png", "animation": folder / "morph.gif"}
    watch.command("sample a morph through ten classes, 100 frames", "sample", DIGITS, **morph)
    watch.command("classify 1", "classify", DIGITS, folder / "drawn-1" / "00000.png")
    watch.command("classify 1,000", "classify", DIGITS, data=watch.args.data or folder / "drawn-1000")


def evaluating(watch: Stopwatch) -> None:
    """With default features, on --data, or else on the bundled digits."""
    data = watch.args.data or ROOT / "mmdit_diffusers" / "data" / "digits.npz"
    flags = {"data": data, "output_dir": watch.folder / "evaluation"}
    watch.command("evaluate 100", "evaluate", DIGITS, num_samples=100, **flags)
    watch.command("evaluate 2,000, the default", "evaluate", DIGITS, **flags)


def converting(watch: Stopwatch) -> None:
    """Pushes go to the tests' stand-in for the Hub, on this machine."""
    server = import_file(ROOT / "tests" / "hub_server.py")
    before = dict(os.environ)
    os.environ.update(HF_ENDPOINT=server.Hub().url, HF_TOKEN=server.WRITE_TOKEN, HF_HUB_DISABLE_XET="1")
    for name, layers, heads in [("small", 2, 1), ("large", 10, 10)]:
        source = write_sd3(watch.folder / f"sd3-{name}", layers, heads)
        size = f"{sum(path.stat().st_size for path in source.iterdir()) / 1e6:,.0f} MB"
        converted = watch.folder / f"converted-{name}"
        watch.command(f"convert an SD3 transformer of {size}", "convert", source, output_dir=converted)
        watch.command("export it", "export", converted, output_dir=watch.folder / f"exported-{name}")
        watch.command("push it", "push", converted, f"me/{name}")
    os.environ.clear()
    os.environ.update(before)


PARTS: dict[str, Callable[[Stopwatch], None]] = {
    part.__name__: part for part in (inspecting, training, encoding, drawing, evaluating, converting)
}


def waiting(args: argparse.Namespace, _scorer: object = None) -> None:
    watch = Stopwatch(args)
    for name in getattr(args, "only", PARTS):
        PARTS[name](watch)
    report(watch.rows, args.output_dir, "waiting")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="MNIST; default: the bundled digits")
    parser.add_argument("--text_encoder", default="google-t5/t5-small")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--output_dir", type=Path, default=Path("runs/benchmarks"))
    waiting(parser.parse_args())


if __name__ == "__main__":
    main()
