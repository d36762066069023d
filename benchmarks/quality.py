"""Time to quality. Seconds count from the launcher's start, so start-up and compiling are in them."""

import argparse
import json
import os
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from harness import batch_size_of, launch, plot, progress_of, report, train
from scoring import PRECISION, Scorer

PEERS = Path(__file__).with_name("peers.py")
RULERS = ("distance", "feature distance")

Row = dict[str, Any]


def scores(scorer: Scorer, pixels: np.ndarray) -> Row:
    return scorer.images(pixels) | {"feature distance": scorer.feature_distance(pixels)}


def best_scores(scorer: Scorer, folder: Path) -> Row:
    """Each ruler at the guidance that suits the peer best under it."""
    files = sorted(folder.glob("samples-*.npy"))
    by_guidance = {path.stem.removeprefix("samples-"): scores(scorer, np.load(path)) for path in files}
    best: Row = {}
    for ruler in RULERS:
        distance, guidance = min((row[ruler], guidance) for guidance, row in by_guidance.items())
        best |= {ruler: distance, f"guidance for {ruler}": guidance}
    return best | {"accuracy": by_guidance[best["guidance for distance"]]["accuracy"]}


def run_peer(args: argparse.Namespace, scorer: Scorer, name: str, label: str, draw: bool, **flags: Any) -> Row:
    arrays, folder = args.output_dir / "arrays.npz", args.output_dir / f"{name.replace(', ', '-')}-{label}"
    np.savez(
        arrays, images=scorer.data.images, labels=scorer.data.conditions, asked=scorer.labels[: None if draw else 0]
    )
    tuned = {"precision": PRECISION, "guidance": args.peer_guidance}
    stock = tuned | {"shape": args.stock_shape, "learning_rate": args.stock_rate}
    own = {
        "stock": stock,
        "stock, compiled": stock | {"compile": 1},
        "unet": tuned | {"unet": args.unet_widths, "learning_rate": args.unet_rate},
        "article": {"article": args.article, "batch_size": 256},
    }[name]
    warm = any(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).glob("fxgraph/*"))
    usage = launch(PEERS, folder, arrays=arrays, **own | flags)
    result = json.loads((folder / "run.json").read_text()) | {"peak MB": max(usage.memory)}
    result["compile cache"] = ("warm" if warm else "cold") if "compile" in own else "unused"
    return result | (best_scores(scorer, folder) if draw else {})


def run_ours(args: argparse.Namespace, scorer: Scorer, minutes: float, seed: int) -> Row:
    """Trained with default flags, and sampled at the pipeline's defaults."""
    folder = args.output_dir / f"ours-{minutes:.3g}-{seed}"
    usage = train(folder, train_data_dir=args.data, max_train_minutes=minutes, seed=seed)
    progress = progress_of(folder)
    row = {"who": "ours", "minutes": minutes, "seed": seed, "steps": progress["step"], "seconds": usage.seconds}
    row |= {"images/s": batch_size_of(folder) * progress["step"] / progress["training_seconds"]}
    return row | {"peak MB": max(usage.memory)} | scores(scorer, scorer.draw(folder))


def curve(rows: list[Row], who: str, ruler: str) -> list[tuple[float, float]]:
    """Minutes, and the mean distance over seeds."""
    own = [row for row in rows if row["who"] == who]
    return [
        (minutes, statistics.mean(row[ruler] for row in own if row["minutes"] == minutes))
        for minutes in sorted({row["minutes"] for row in own})
    ]


def speed_up(ours: list[tuple[float, float]], minutes: float, distance: float) -> str:
    """How much sooner we reach a peer's distance: interpolated on log scales, and never extrapolated."""
    for index, (late, low) in enumerate(ours):
        if low <= distance and index == 0:
            return f"over {minutes / late:.2g}"
        if low <= distance:
            early, high = ours[index - 1]
            return f"{minutes / (early * (late / early) ** (np.log(high / distance) / np.log(high / low))):.2g}"
    return f"under {minutes / ours[-1][0]:.2g}"


def quality(args: argparse.Namespace, scorer: Scorer) -> None:
    rows: list[Row] = []
    for name in args.peers:
        for seed in range(args.peer_seeds):
            result = run_peer(args, scorer, name, str(seed), True, minutes=args.peer_minutes, seed=seed)
            rows.append({"who": name, "minutes": args.peer_minutes, "seed": seed} | result)
    targets = {(name, ruler): curve(rows, name, ruler)[0] for name in args.peers for ruler in RULERS}
    for index, minutes in enumerate(sorted(args.our_minutes)):
        rows += [run_ours(args, scorer, minutes, seed) for seed in range(1 if index else args.seeds)]
        report(rows, args.output_dir, "quality")
        if targets and all(curve(rows, "ours", ruler)[-1][1] <= far for (_, ruler), (_, far) in targets.items()):
            break
    ratios = [
        {"peer": name, "ruler": ruler, "times sooner": speed_up(curve(rows, "ours", ruler), *target)}
        for (name, ruler), target in targets.items()
    ]
    report(ratios, args.output_dir, "speed-up")
    curves = {who: curve(rows, who, "distance") for who in ["ours", *args.peers]}
    plot(curves, "minutes of wall clock", "Frechet distance (judge)", args.output_dir / "quality.png")


def article_quality(args: argparse.Namespace, scorer: Scorer) -> None:
    """The article's script for `--article_epochs`, then ours for a twentieth of the time that took."""
    theirs = run_peer(args, scorer, "article", "final", True, epochs=args.article_epochs)
    ours = run_ours(args, scorer, theirs["seconds"] / 60 / 20, 0)
    report([{"who": "article", "epochs": args.article_epochs} | theirs, ours], args.output_dir, "article-quality")
