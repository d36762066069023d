"""Whether a long run at a high rate stays within fp16's range. Other flags go to the trainer."""

import argparse
from pathlib import Path

import torch
from harness import report, train
from safetensors.torch import load_file
from torch import Tensor, nn

from mmdit_diffusers import MMDiTPipeline

STRESS = {"preset": "tiny", "train_batch_size": 8, "learning_rate": 0.015, "max_train_steps": 20_000}


def draw(pipe: MMDiTPipeline) -> Tensor:
    pipe.set_progress_bar_config(disable=True)
    return pipe(num_images_per_prompt=2, generator=torch.Generator().manual_seed(0), output_type="pt").images


def largest_activation(checkpoint: Path) -> float:
    """Of any layer while sampling, with the weights that train and not their average."""
    pipe = MMDiTPipeline.from_pretrained(checkpoint)
    state = load_file(checkpoint / "training_state.safetensors")
    pipe.transformer.load_state_dict({name: state[f"weights/{name}"] for name in pipe.transformer.state_dict()})
    peaks = []

    def note(layer: nn.Module, inputs: object, output: Tensor | tuple[Tensor | None, ...]) -> None:
        outputs = output if isinstance(output, tuple) else [output]
        peaks.extend(value.abs().max().item() for value in outputs if value is not None)

    for layer in pipe.transformer.modules():
        layer.register_forward_hook(note)
    draw(pipe)
    return max(peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--run", type=Path, help="measure the checkpoints of this run, and train none")
    args, rest = parser.parse_known_args()
    run = args.run or args.output_dir / "activations"
    if not args.run:
        train(run, *rest, **STRESS, checkpointing_steps=1000, checkpoints_total_limit=20, previews=False)
    steps = sorted(int(path.name.removeprefix("checkpoint-")) for path in run.glob("checkpoint-*"))
    rows = [{"step": step, "largest activation": largest_activation(run / f"checkpoint-{step}")} for step in steps]
    full, half = (draw(MMDiTPipeline.from_pretrained(run, dtype=dtype)) for dtype in (torch.float32, torch.float16))
    rows[-1]["fp16's largest error, of 255"] = 255 * (full - half).abs().max().item()
    report(rows, args.output_dir, "activations")


if __name__ == "__main__":
    main()
