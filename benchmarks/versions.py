"""This checkout beside another, in turns: images per second in training, with the same flags."""

import argparse
import statistics
from pathlib import Path

from harness import ROOT, launch, progress_of, report

STEPS = {"micro": 200, "tiny": 100, "tutorial": 12}


def images_per_second(checkout: Path, preset: str, output: Path, data: Path | None) -> float:
    """Over the second half of a run, without its saves."""
    half = STEPS[preset] // 2
    flags = {"preset": preset, "train_batch_size": 64, "max_train_steps": 2 * half, "checkpointing_steps": half}
    launch(checkout / "train_accelerate.py", output, train_data_dir=data, previews=False, **flags)
    middle, end = (each["training_seconds"] - each["saving_seconds"] for each in map(progress_of, [output] * 2, [0, 1]))
    return 64 * half / (end - middle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a folder with the other version's source")
    parser.add_argument("--data", type=Path, help="default: the bundled digits")
    parser.add_argument("--presets", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/benchmarks"))
    args = parser.parse_args()
    checkouts = {"other": args.other, "this": ROOT}
    rows = []
    for preset in args.presets:
        rates: dict[str, list[float]] = {name: [] for name in checkouts}
        for turn in range(args.rounds):
            for name, checkout in checkouts.items():
                output = args.output_dir / f"{preset}-{name}-{turn}"
                rates[name].append(images_per_second(checkout, preset, output, args.data))
        other, this = (statistics.mean(rates[name]) for name in checkouts)
        rows.append({"preset": preset, "other, images/s": other, "this, images/s": this, "ratio": this / other})
        report(rows, args.output_dir, "versions")


if __name__ == "__main__":
    main()
