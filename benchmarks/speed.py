"""Us and the peers, in turn: time to quality, throughput, and what else users wait for. Uses a GPU if there is one."""

import argparse
import os
from pathlib import Path

from quality import article_quality, quality
from scoring import Scorer
from throughput import large, sampling, throughput
from waiting import waiting

PEERS = ("stock", "stock, compiled", "unet", "article")


def main() -> None:
    parts = {part.__name__: part for part in (quality, article_quality, throughput, sampling, large, waiting)}
    parser = argparse.ArgumentParser(description=__doc__)
    Scorer.add_arguments(parser)
    parser.add_argument("--parts", nargs="+", choices=parts, default=["quality", "throughput", "sampling"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["stock", "stock, compiled"])
    parser.add_argument("--peer_guidance", type=float, nargs="+", default=[1, 1.5, 2, 3], help="the best counts")
    parser.add_argument("--article", type=Path, help="the article's script, for the peer of that name")
    parser.add_argument("--our_minutes", type=float, nargs="+", default=[2, 4, 8], help="tried until one matches")
    parser.add_argument("--peer_minutes", type=float, default=10)
    parser.add_argument("--article_epochs", type=float, default=100)
    parser.add_argument("--throughput_steps", type=int, default=50, help="use about 800 on a GPU")
    parser.add_argument("--sampling_batches", type=int, nargs="+", default=[1, 256])
    parser.add_argument("--large_shape", type=int, nargs=3, default=[1024, 14, 128], help="width, depth, batch")
    parser.add_argument("--seeds", type=int, default=2, help="of ours, at the first of --our_minutes")
    parser.add_argument("--peer_seeds", type=int, default=1)
    parser.add_argument("--text_encoder", default="google-t5/t5-small", help="for the waiting part")
    parser.add_argument("--stock_shape", type=int, nargs=3, default=[96, 4, 4], help="width, depth, patch")
    parser.add_argument("--stock_rate", type=float, default=4e-3)
    parser.add_argument("--unet_widths", type=int, nargs="+", default=[32, 64])
    parser.add_argument("--unet_rate", type=float, default=1.2e-2)
    args = parser.parse_args()
    if ("article" in args.peers or "article_quality" in args.parts) and not args.article:
        parser.error("the article's script is needed: give --article")
    args.output_dir.mkdir(parents=True, exist_ok=True)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(args.output_dir.resolve() / "compile-cache")  # cold at the start
    scorer = Scorer(args)
    for name in args.parts:
        parts[name](args, scorer)


if __name__ == "__main__":
    main()
