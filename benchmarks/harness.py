"""What the benchmarks share: running commands as a user would, scoring, and reporting."""

import importlib.util
import json
import platform
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent


@dataclass
class Usage:
    seconds: float
    memory: list[float]  # MB of the whole process tree, a few times a second
    output: str


def run(*command: object, log: Path) -> Usage:
    """Run Python with these arguments. Memory is the processes' own, without mapped files."""
    log.parent.mkdir(parents=True, exist_ok=True)
    start, memory = time.perf_counter(), []
    with log.open("w") as file:
        process = psutil.Popen([sys.executable, *map(str, command)], stdout=file, stderr=subprocess.STDOUT)
        while True:
            try:
                sizes = [each.memory_info() for each in (process, *process.children(recursive=True))]
                memory.append(sum(size.rss - getattr(size, "shared", 0) for size in sizes) / 1e6)
                code = process.wait(0.25)
                break
            except (psutil.TimeoutExpired, psutil.NoSuchProcess):
                continue
    if code:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read_text()[-3000:]}")
    return Usage(time.perf_counter() - start, memory, log.read_text())


def words(**flags: Any) -> list[str]:
    given = {name: value if isinstance(value, list) else [value] for name, value in flags.items() if value is not None}
    return [str(word) for name, values in given.items() for word in (f"--{name}", *values)]


def launch(script: Path, output: Path, *extra: object, **flags: Any) -> Usage:
    if output.exists():
        sys.exit(f"{output} exists; a benchmark needs a new folder.")
    arguments = [*words(output_dir=output, **flags), *extra]
    return run("-m", "accelerate.commands.launch", script, *arguments, log=output.parent / f"{output.name}.log")


def train(output: Path, *extra: object, **flags: Any) -> Usage:
    return launch(ROOT / "train_accelerate.py", output, *extra, **flags)


def progress_of(output: Path, checkpoint: int = -1) -> dict[str, Any]:
    folders = sorted(output.glob("checkpoint-*"), key=lambda path: int(path.name.partition("-")[2]))
    state = json.loads((folders[checkpoint] / "state.json").read_text())
    return state["progress"]


def batch_size_of(output: Path) -> int:
    return json.loads((output / "run.json").read_text())["recipe"]["batching"]["batch_size"]


def import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def report(rows: list[dict[str, Any]], folder: Path, name: str) -> None:
    """Write the rows as JSON and as a Markdown table, and print the table."""
    import torch

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{psutil.cpu_count()} CPU cores"
    machine = f"{device}, {platform.machine()}, torch {torch.__version__}"
    columns = list(dict.fromkeys(key for row in rows for key in row))

    def cell(value: Any) -> str:
        if not isinstance(value, float):
            return str(value)
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    lines = [columns, ["---"] * len(columns), *([cell(row.get(key, "")) for key in columns] for row in rows)]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps({"machine": machine, "rows": rows}, indent=1))
    (folder / f"{name}.md").write_text(f"{machine}\n\n{table}\n")
    print(f"\n{name}: {machine}\n\n{table}", flush=True)


def plot(curves: dict[str, list[tuple[float, float]]], x: str, y: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullLocator

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        axes.loglog(*zip(*sorted(points), strict=True), "o-", label=name)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_locator(NullLocator())
    axes.set(xlabel=x, ylabel=y)
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(path)
