"""What sharding takes and survives: memory, bytes a step, and random kills. It needs no GPU.

memory    trains one step in real processes on a CPU, and gives each one's peak while starting, stepping and saving
traffic   counts what one process of a large cluster sends in a step, by running that step on tensors without values
presets   the training state of each preset
kills     kills a sharded run twenty times, and compares its end with an unbroken run's
"""

import argparse
import collections
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import torch
import torch.distributed as dist
from harness import ROOT, report, words
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from mmdit_diffusers import MMDiTTransformer2DModel, hardware
from mmdit_diffusers.cli import main as mmdit
from mmdit_diffusers.engine import muon
from mmdit_diffusers.engine.saving import Saver
from mmdit_diffusers.engine.sharding import sharded, state_bytes
from mmdit_diffusers.engine.shards import local
from mmdit_diffusers.engine.state import TrainState
from mmdit_diffusers.engine.step import Step
from mmdit_diffusers.objectives.denoising import Denoising
from mmdit_diffusers.recipe.defaults import ADAMW, EMA_POWER, GUIDE, MUON
from mmdit_diffusers.recipe.presets import SIZES
from mmdit_diffusers.recipe.schema import Optimization
from mmdit_diffusers.tasks.recomputation import recompute_activations

GB = 1e9
OPTIMIZATION = Optimization(ADAMW, MUON, max_grad_norm=1.0, ema_power=EMA_POWER, ema_decay=None)
RECIPE = SimpleNamespace(optimization=OPTIMIZATION, guide=GUIDE)
TEXT_TOKENS = 77


def own_memory(process: psutil.Process) -> int:
    """Without mapped files, which the system can drop at any time."""
    memory = process.memory_info()
    return memory.rss - memory.shared


class Peaks:
    """Of this process's memory in each phase, over what it had at first."""

    def __init__(self) -> None:
        self.process = psutil.Process()
        self.at_first = own_memory(self.process)
        self.phase = "starting"
        self.peaks: dict[str, int] = collections.defaultdict(int)
        threading.Thread(target=self.watch, daemon=True).start()

    def watch(self) -> None:
        while True:
            self.peaks[self.phase] = max(self.peaks[self.phase], own_memory(self.process) - self.at_first)
            time.sleep(0.005)


def measured_rank(arguments: list[str], environment: dict[str, str], results: multiprocessing.SimpleQueue) -> None:
    os.environ.update(environment)
    peaks, take_step, save = Peaks(), Step.__call__, Saver.save
    sizes = {}

    def stepping(step: Step, *arguments: object) -> None:
        peaks.phase = "in a step"
        take_step(step, *arguments)
        tensors = [*map(local, step.state.tensors().values()), *step.state.optimizer.gradients()]
        sizes["unsharded"] = state_bytes(step.state.model, RECIPE)
        sizes["state"] = sum(tensor.nbytes for tensor in tensors)

    def saving(saver: Saver, *arguments: object) -> Path:
        peaks.phase = "saving"
        return save(saver, *arguments)

    Step.__call__, Saver.save = stepping, saving
    mmdit(arguments)
    whole = sizes.pop("unsharded")
    shares = {f"{name}, share": size / whole for name, size in (sizes | peaks.peaks).items()}
    results.put({"process": int(environment["RANK"]), "unsharded state, GB": whole / GB, **shares})


def memory(args: argparse.Namespace) -> None:
    """With pictures of four pixels a side, so that activations play no part."""
    run, data = args.output_dir / "memory", args.output_dir / "dots.npz"
    args.output_dir.mkdir(parents=True, exist_ok=True)
    pictures = np.random.default_rng(0).integers(0, 256, (64, 4, 4, 3), dtype=np.uint8)
    np.savez(data, images=pictures, labels=np.arange(64) % 2)
    flags = {"preset": args.preset, "max_train_steps": 1, "train_batch_size": 1, "shard": True, "num_threads": 1}
    arguments = ["train", *words(train_data_dir=data, output_dir=run, mixed_precision="no", **flags)]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "ACCELERATE_USE_CPU": "true"}
    shared |= {"WORLD_SIZE": args.processes, "LOCAL_WORLD_SIZE": args.processes}
    context = multiprocessing.get_context("fork")
    results, ranks = context.SimpleQueue(), []
    for rank in range(args.processes):
        environment = {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        ranks.append(context.Process(target=measured_rank, args=(arguments, environment, results)))
        ranks[-1].start()
    try:
        processes = [psutil.Process(rank.pid) for rank in ranks]
        inherited = own_memory(psutil.Process())
        while all(rank.is_alive() for rank in ranks):
            if inherited + sum(own_memory(process) - inherited for process in processes) > args.most_gb * GB:
                sys.exit(f"The processes took more than --most_gb {args.most_gb}.")
            time.sleep(0.1)
        for rank in ranks:
            rank.join(60)
    finally:
        for rank in ranks:
            rank.kill()
        shutil.rmtree(run, ignore_errors=True)
    if any(rank.exitcode for rank in ranks):
        sys.exit("A process failed.")
    report(sorted((results.get() for _ in ranks), key=lambda row: row["process"]), args.output_dir, "memory")


def text_model(preset: str) -> MMDiTTransformer2DModel:
    """For 512 pixels in a VAE's latents, which is 1,024 patches."""
    return MMDiTTransformer2DModel(64, 16, 2, text_dim=768, data_std=1.0, **SIZES[preset].config())


class Traffic(TorchDispatchMode):
    """Bytes that this process sends, if collectives go round a ring, within its machine and beyond."""

    def __init__(self, processes_here: int) -> None:
        super().__init__()
        self.processes_here = processes_here
        self.sent: dict[tuple[str, str], float] = collections.defaultdict(float)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
            ranks = dist.get_process_group_ranks(group)
            sides = ([leaf.nbytes for leaf in tree_leaves(arg) if isinstance(leaf, torch.Tensor)] for arg in args)
            name = operation.name().removeprefix("c10d::").strip("_").removesuffix("_base")
            laps = 2 if name == "allreduce" else 1
            link = "within" if max(ranks) < self.processes_here else "between"
            self.sent[name, link] += laps * max(map(sum, sides)) * (len(ranks) - 1) / len(ranks)
        return operation(*args, **kwargs or {})


def traffic(args: argparse.Namespace) -> None:
    """The trainer's own step in bf16 with recomputation, as the first of all processes takes it."""
    each, device = args.gpus // args.machines, torch.device("cpu")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=args.gpus)
    muon.WORTH_SHARING["cpu"] = muon.WORTH_SHARING["gpu"]
    runtime = SimpleNamespace(device=device, precision="bf16", processes=args.gpus, processes_here=each)
    runtime.gather, runtime.host_subgroup = lambda value: [value], lambda ranks: None
    runtime.autocast = lambda: hardware.autocast(device, "bf16", cache_weights=False)
    with torch.device("meta"):
        model = text_model(args.traffic_preset)
    parameters = model.num_parameters()
    recompute_activations(model)
    FakeTensorMode.__deepcopy__ = lambda mode, memo: mode
    with sharded(model, list(model.blocks), runtime) as sharding, FakeTensorMode(allow_non_fake_inputs=True):
        model.to_empty(device=device)
        state = TrainState(model, OPTIMIZATION, device, "bf16", None, sharding.replicas, sharding)
        step = Step(state, model, Denoising(model), runtime, passes=1)
        batch = {name: torch.empty(args.batch, 16, 64, 64) for name in ("data", "noise")}
        batch |= {
            "timestep": torch.empty(args.batch),
            "encoder_hidden_states": torch.empty(args.batch, TEXT_TOKENS, 768),
        }
        rows = []
        for part, work in [("passes", lambda: step.compute_gradients(batch)), ("update", step.apply_gradients)]:
            with FlopCounterMode(display=False) as flops, Traffic(each) as counted:
                work()
            rows.append({"part": part, "TFLOP, without attention": flops.get_total_flops() / 1e12})
            rows += [
                {"part": part, "message": name, "machines": link, "GB sent": size / GB, "a weight": size / parameters}
                for (name, link), size in counted.sent.items()
            ]
    dist.destroy_process_group()
    print(f"{parameters / 1e6:,.0f}M parameters on {args.machines} x {each} devices, {args.batch} images each")
    report(rows, args.output_dir, "traffic")


def presets(args: argparse.Namespace) -> None:
    rows = []
    for preset in SIZES:
        with torch.device("meta"):
            model = text_model(preset)
        size = state_bytes(model, RECIPE) / GB
        shares = {f"GB each of {count}": size / count for count in (1, 2, 4, 8)}
        on_disk = size * 24 / 20  # without the gradients, and with the pipeline's transformer and guide
        rows.append({"preset": preset, "parameters, M": model.num_parameters() / 1e6, **shares, "checkpoint": on_disk})
    report(rows, args.output_dir, "presets")


def kills(args: argparse.Namespace) -> None:
    test = "tests/training/test_processes.py::test_a_run_killed_at_arbitrary_moments_ends_bit_for_bit[2]"
    environment = os.environ | {"MMDIT_TEST_KILLS": str(args.kills)}
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-rP", test], cwd=ROOT, env=environment, check=True)


def main() -> None:
    parts = {part.__name__: part for part in (memory, traffic, presets, kills)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--preset", choices=SIZES, default="xl", help="for memory")
    parser.add_argument("--processes", type=int, default=4, help="for memory")
    parser.add_argument("--most_gb", type=float, default=14, help="for memory: give up beyond this, in all")
    parser.add_argument("--traffic_preset", choices=SIZES, default="xxl")
    parser.add_argument("--gpus", type=int, default=64, help="for traffic")
    parser.add_argument("--machines", type=int, default=8, help="for traffic")
    parser.add_argument("--batch", type=int, default=32, help="for traffic: images on each GPU")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/benchmarks"))
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
