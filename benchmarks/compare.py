"""MMDiT against DiT and flow against DDPM at equal training time, and quality against sampling steps."""

import argparse

from harness import plot, progress_of, report, train
from scoring import Scorer

VARIANTS = {
    f"{model}, {objective}": {"dual_stream": model == "MMDiT", "objective": objective.lower()}
    for objective in ("flow", "DDPM")
    for model in ("MMDiT", "DiT")
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Scorer.add_arguments(parser)
    parser.add_argument("--minutes", type=float, default=1.5)
    parser.add_argument("--steps", type=int, nargs="+", default=[2, 4, 8, 16, 32])
    args = parser.parse_args()
    scorer, rows, curves = Scorer(args), [], {}
    for index, (name, flags) in enumerate(VARIANTS.items()):
        folder = args.output_dir / f"compare-{index}"
        train(folder, train_data_dir=args.data, max_train_minutes=args.minutes, **flags)
        scores = {
            steps: scorer.images(scorer.draw(folder, num_inference_steps=steps, guidance_scale=1))
            for steps in args.steps
        }
        curves[name] = [(steps, score["distance"]) for steps, score in scores.items()]
        row = {"model": name, "training steps": progress_of(folder)["step"]}
        row |= {f"distance, {steps} steps": distance for steps, distance in curves[name]}
        rows.append(row | {f"accuracy, {args.steps[-1]} steps": scores[args.steps[-1]]["accuracy"]})
    report(rows, args.output_dir, "compare")
    plot(curves, "sampling steps", "Frechet distance (judge)", args.output_dir / "compare.png")


if __name__ == "__main__":
    main()
