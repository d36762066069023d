"""Images per second, in training and in sampling, beside the peers and the machine's ceiling."""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from diffusers import EMAModel, FlowMatchEulerDiscreteScheduler, SD3Transformer2DModel
from harness import progress_of, report, train
from peers import Stock
from quality import run_peer
from scoring import DEVICE, PRECISION, Scorer
from torch.utils.flop_counter import FlopCounterMode

from mmdit_diffusers import MMDiTPipeline, MMDiTTransformer2DModel, hardware
from mmdit_diffusers.convert import TUTORIAL_CONFIG
from mmdit_diffusers.engine.runtime import Runtime
from mmdit_diffusers.engine.state import TrainState
from mmdit_diffusers.engine.step import Step
from mmdit_diffusers.objectives.denoising import Denoising
from mmdit_diffusers.recipe.defaults import ADAMW, EMA_POWER, MUON
from mmdit_diffusers.recipe.schema import Optimization

ARTICLE_SHAPE = [256, 8, 4, 64, 8]


def seconds_each(*actions: Callable[[], object]) -> list[float]:
    """Each action's median time once warm. They take turns, so that a slow spell of the machine falls on all."""

    def timed(action: Callable[[], object]) -> float:
        start = time.perf_counter()
        action()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    for action in actions * (6 if DEVICE.type == "cuda" else 1):  # enough for sampling to record and try its graph
        timed(action)
    rounds, until = [], time.perf_counter() + 10
    while len(rounds) < 3 or time.perf_counter() < until:
        rounds.append([timed(action) for action in actions])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def matrix_ceiling() -> float:
    side = 8192 if DEVICE.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=DEVICE).to(hardware.DTYPES[PRECISION])
    return 2 * side**3 / seconds_each(lambda: matrix @ matrix)[0]


def throughput(args: argparse.Namespace, scorer: Scorer) -> None:
    """At the article's shape, over the second half of a run. The quality part counts start-up and compiling."""
    on_gpu, folder = DEVICE.type == "cuda", args.output_dir / "ours-throughput"
    batch, half = 256 if on_gpu else 64, args.throughput_steps // 2
    flags = {"preset": "tutorial", "train_batch_size": batch, "previews": False, "compile": on_gpu}
    usage = train(folder, train_data_dir=args.data, max_train_steps=2 * half, checkpointing_steps=half, **flags)
    middle, end = (
        each["training_seconds"] - each["saving_seconds"] for each in (progress_of(folder, 0), progress_of(folder))
    )
    rate = batch * half / (end - middle)
    rows = [{"who": "ours", "images/s": rate, "peak MB": max(usage.memory)}]
    flags = {"epochs": 2 * half * batch / len(scorer.data), "batch_size": batch, "shape": ARTICLE_SHAPE}
    for name in args.peers:
        result = run_peer(args, scorer, name, "throughput", False, **flags)
        rows.append({"who": name} | {key: result[key] for key in ("images/s", "peak MB", "compile cache")})
        report(rows, args.output_dir, "throughput")

    model = MMDiTTransformer2DModel.from_pretrained(folder, subfolder="transformer")
    with FlopCounterMode(display=False) as counter, torch.autocast("cpu"):
        model(torch.randn(1, model.config.in_channels, *model.trained_size), 500).sample.sum().backward()
    ceiling = matrix_ceiling()
    for row in rows:
        row["ours / this"] = rate / row["images/s"]
        row[f"% of {ceiling / 1e9:,.0f} GFLOP/s"] = 100 * row["images/s"] * counter.get_total_flops() / ceiling
    report(rows, args.output_dir, "throughput")


def sampling(args: argparse.Namespace, scorer: Scorer) -> None:
    """The article's shape, with random weights in the same dtype: our pipeline, and the stock class's bare loop."""
    dtype, steps, rows = hardware.DTYPES[PRECISION], 4, []
    model = MMDiTTransformer2DModel(28, 1, class_names=["0"], position_table_size=[7, 7], **TUTORIAL_CONFIG)
    ours, stock = (
        MMDiTPipeline(model.eval(), FlowMatchEulerDiscreteScheduler()).to(DEVICE, dtype),
        Stock(28, 1, *ARTICLE_SHAPE).to(DEVICE, dtype),
    )
    ours.set_progress_bar_config(disable=True)

    @torch.no_grad()
    def stock_loop(batch: int) -> None:
        scheduler, x = FlowMatchEulerDiscreteScheduler(), torch.randn(batch, 1, 28, 28, device=DEVICE, dtype=dtype)
        scheduler.set_timesteps(steps, DEVICE)
        for timestep in scheduler.timesteps:
            labels = torch.zeros(batch, dtype=torch.long, device=DEVICE)
            x = scheduler.step(stock(x, timestep.expand(batch) / 1000, labels), timestep, x).prev_sample

    for batch in args.sampling_batches:
        call = {"class_labels": [0] * batch, "num_inference_steps": steps, "output_type": "pt"}
        mine, theirs = seconds_each(partial(ours, **call), partial(stock_loop, batch))
        rows.append(
            {"batch": batch, "ours, images/s": batch / mine, "stock, images/s": batch / theirs, "ratio": theirs / mine}
        )
    report(rows, args.output_dir, "sampling")


def large(args: argparse.Namespace, scorer: Scorer) -> None:
    """The whole step of a large model, optimizer and EMA included, on 256 image and 77 text tokens of random data."""
    width, depth, batch = args.large_shape
    runtime, rows = Runtime(PRECISION), []
    data, text = torch.randn(batch, 16, 32, 32, device=DEVICE), torch.randn(batch, 77, 768, device=DEVICE)
    inputs = {"data": data, "noise": torch.randn_like(data), "timestep": 1000 * torch.rand(batch, device=DEVICE)}

    def ours() -> Callable[[], object]:
        model = MMDiTTransformer2DModel(32, 16, 2, depth, width // 64, text_dim=768, qk_norm=True).to(DEVICE)
        state = TrainState(
            model, Optimization(ADAMW, MUON, max_grad_norm=1.0, ema_power=EMA_POWER, ema_decay=None), DEVICE, PRECISION
        )
        if DEVICE.type == "cuda":
            model.compile_repeated_blocks()
        step = Step(state, model, Denoising(model), runtime, passes=1)
        return lambda: step(inputs | {"encoder_hidden_states": text}, 1e-4)

    def stock() -> Callable[[], object]:
        model = SD3Transformer2DModel(
            32, 2, 16, depth, 64, width // 64, 768, width, 768, 16, 16, qk_norm="rms_norm"
        ).to(DEVICE)
        optimizer, average = (
            torch.optim.AdamW(model.parameters(), 1e-4, fused=True),
            EMAModel(model.parameters(), foreach=True),
        )

        def step() -> None:
            with runtime.autocast():
                prediction = model(data, text, text.mean(1), inputs["timestep"]).sample
            torch.nn.functional.mse_loss(prediction.float(), inputs["noise"]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            average.step(model.parameters())

        return step

    flops, ceiling = 6 * batch * depth * 333 * (12 * width**2 + 2 * 333 * width), matrix_ceiling()
    for build in (ours, stock):
        gc.collect()
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        (seconds,) = seconds_each(build())
        rows.append({"who": build.__name__, "images/s": batch / seconds, "TFLOP/s": flops / seconds / 1e12})
        rows[-1]["% of measured ceiling"] = 100 * flops / seconds / ceiling
        if DEVICE.type == "cuda":
            rows[-1]["peak GPU MB"] = torch.cuda.max_memory_allocated() / 1e6
        report(rows, args.output_dir, "large")
