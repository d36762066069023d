"""All that needs a GPU, most valuable first, in parts of under ten minutes that each write their results as they go.

Without a GPU it rehearses the same commands at a small size.
"""

import argparse
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
from harness import ROOT, report, words

PART_SECONDS = 590
SPEED = ROOT / "benchmarks" / "speed.py"
MMDIT = ["-c", "from mmdit_diffusers.cli import main; main()"]
LAUNCH = ["-m", "accelerate.commands.launch", ROOT / "train_accelerate.py"]


def commands(args: argparse.Namespace) -> dict[str, list[object]]:
    """Python's arguments for each part."""
    output = args.output_dir
    on_gpu = torch.cuda.is_available()
    peers = ["stock", "stock, compiled"] + (["article"] if args.article else [])

    def train(name: str, minutes: float) -> list[object]:
        budget = minutes if on_gpu else 0.5
        return [*LAUNCH, *words(train_data_dir=args.data, max_train_minutes=budget, output_dir=output / name)]

    def speed(part: str, **flags: object) -> list[object]:
        return [SPEED, *words(parts=part, data=args.data, features="pixels", output_dir=output / part, **flags)]

    tests = [ROOT / "tests" / "test_cuda.py", ROOT / "tests" / "training" / "test_fast_paths.py"]
    real = args.data or ROOT / "mmdit_diffusers" / "data" / "digits.npz"
    scoring = words(data=real, features=args.features, num_samples=10_000 if on_gpu else 64)
    return {
        "tests": ["-m", "pytest", "-v", "--tb=short", *tests, "-k", "cuda"],
        "pictures": train("pictures", 2),
        "throughput": speed("throughput", peers=peers, article=args.article, throughput_steps=800 if on_gpu else 4),
        "sampling": speed("sampling", sampling_batches=[1, 256] if on_gpu else [1, 4]),
        "large": speed("large", large_shape=[1024, 14, 128] if on_gpu else [64, 2, 2]),
        "sharded": [*train("sharded", 4), *words(shard=True, preset="base" if on_gpu else "micro", compile=on_gpu)],
        "longest": train("longest", 9.5),  # long enough to compile by default
        "scores": [*MMDIT, "evaluate", output / "longest", *scoring],
    }


def run_part(arguments: list[object], log: Path) -> str:
    with log.open("w") as file:
        process = psutil.Popen([sys.executable, "-u", *map(str, arguments)], stdout=file, stderr=subprocess.STDOUT)
        try:
            code = process.wait(PART_SECONDS)
        except psutil.TimeoutExpired:
            for started in [*process.children(recursive=True), process]:
                started.kill()
            return "timed out"
    if code:
        return "failed"
    if "goes on without" in log.read_text():
        return "a fast path failed its trial"
    return "passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", help="default: all")
    parser.add_argument("--data", type=Path, help="labelled images, such as CIFAR-10; default: the bundled digits")
    parser.add_argument("--article", type=Path, help="the article's script, for the peer of that name")
    parser.add_argument("--features", default="pixels", help="as in `mmdit evaluate`; these need no download")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/gpu"))
    args = parser.parse_args()
    parts = commands(args)
    if unknown := set(args.parts or []) - parts.keys():
        parser.error(f"there is no part {', '.join(unknown)}; choose among {', '.join(parts)}")
    results = args.output_dir / "results"  # small enough to carry off the machine
    results.mkdir(parents=True, exist_ok=True)

    rows = []
    for name in args.parts or parts:
        folder = args.output_dir / name
        if folder.exists():
            folder.rename(folder.with_name(f"{name}-before-{time.time():.0f}"))
        log = results / f"{name}.log"
        start = time.perf_counter()
        outcome = run_part(parts[name], log)
        print(f"\n{name}: {outcome}\n{log.read_text()[-2500:]}", flush=True)
        for source, suffix in [("samples.png", ".png"), (f"{name}.md", ".md")]:
            if (folder / source).exists():
                shutil.copyfile(folder / source, results / f"{name}{suffix}")
        rows.append({"part": name, "outcome": outcome, "seconds": time.perf_counter() - start})
        report(rows, args.output_dir, "parts")
    sys.exit(any(row["outcome"] != "passed" for row in rows))


if __name__ == "__main__":
    main()
