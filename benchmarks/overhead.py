"""What default checkpoints and previews cost, and whether memory stays flat. Other flags go to the trainer."""

import argparse
from pathlib import Path

from harness import progress_of, report, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--minutes", type=float, default=10)
    args, rest = parser.parse_known_args()
    usage = train(args.output_dir / "overhead", *rest, max_train_minutes=args.minutes)
    progress, tenth = progress_of(args.output_dir / "overhead"), len(usage.memory) // 10
    saves = len(list((args.output_dir / "overhead" / "previews").iterdir()))
    saving = progress["saving_seconds"] * saves / (saves - 1)  # the last save cannot record itself
    row = {"run, s": usage.seconds, "saves": saves, "saving, s": saving, "share, %": 100 * saving / usage.seconds}
    row |= {f"peak MB, tenth {part + 1}": max(usage.memory[part * tenth : (part + 1) * tenth]) for part in (1, 4, 9)}
    report([row], args.output_dir, "overhead")


if __name__ == "__main__":
    main()
