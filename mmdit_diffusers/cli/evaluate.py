import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from ..data.cache import Dataset, to_picture
from ..data.load import load, refuse_inside, skip_report
from ..errors import UserError
from ..evaluation import distances
from ..evaluation.features import Extractor, load_extractor
from ..evaluation.generation import generate_like
from ..hub import card
from ..pictures import grid
from ..pipeline import MMDiTPipeline
from ..pretrained import hub_id
from ..storage import read_json, write_json
from .flags import EvaluateFlags
from .loading import framed_for, known_classes, mixed_precision, open_pipeline

NEAREST_SHEET = "nearest_training_images.png"  # shows training images, so it is never pushed


def check_data(pipe: MMDiTPipeline, data: Dataset) -> None:
    if len(data) < 16:
        raise UserError(f"Evaluation needs at least 16 real images, and the data has {len(data)}.")
    if pipe.transformer.config.text_dim and not data.captions:
        raise UserError(f"The pipeline follows captions, but the data is {data.summary()}.")
    if pipe.class_names:
        known_classes(pipe, data)


def measure(
    flags: EvaluateFlags, pipe: MMDiTPipeline, data: Dataset, extractor: Extractor, rows: np.ndarray, images: np.ndarray
) -> dict[str, float]:
    real_rows = np.unique(rows)
    generated, real = extractor.features(images), extractor.cached_features(data, real_rows)
    metrics = distances.distances(generated, real, extractor.name)
    conditions = torch.from_numpy(data.conditions)
    if len(pipe.class_names) > 1:
        metrics |= distances.class_accuracy(generated, conditions[rows], real, conditions[real_rows], extractor.name)
    if data.captions and pipe.transformer.config.text_dim and flags.clip_model != "none":
        try:
            scorer = distances.ClipScorer(flags.clip_model, pipe.device)
        except UserError as error:
            print(f"The CLIP score was not measured. {error}", file=sys.stderr)
        else:
            name = hub_id(flags.clip_model) or Path(flags.clip_model).name
            metrics[f"CLIP score ({name})"] = scorer.score(images, [data.captions[index] for index in conditions[rows]])
    return metrics


def check_copying(images: np.ndarray, data: Dataset, device: torch.device, sheet: Path) -> float:
    """Draws the most suspect samples, each left of its nearest training image, and returns the share of copies."""
    rows, ratios = distances.nearest_training_images(images, data, device)
    pairs = [(images[index], data.images[rows[index]]) for index in ratios.argsort()[:32].tolist()]
    grid([to_picture(image) for pair in pairs for image in pair], 8).save(sheet)
    return (ratios < distances.COPY_RATIO).float().mean().item()


def store(result: dict[str, Any], folder: Path) -> None:
    """Keep other measurements of the same weights beside this one."""
    earlier = read_json(folder / card.RESULTS) if (folder / card.RESULTS).exists() else []
    setting = ("weights", "data", "features", "num_samples", "steps", "guidance")
    write_json(
        folder / card.RESULTS, [*(old for old in earlier if any(old[key] != result[key] for key in setting)), result]
    )


def run(flags: EvaluateFlags) -> None:
    on_cpu = flags.device == "cpu" or not torch.accelerator.is_available()
    state = PartialState(cpu=on_cpu) if int(os.environ.get("WORLD_SIZE", 1)) > 1 else None
    rank, ranks = (state.process_index, state.num_processes) if state else (0, 1)
    pipe = open_pipeline(flags.pipeline, state.device if state else flags.device)
    assert pipe.source_folder is not None
    output = flags.output_dir or (Path("evaluation") if hub_id(flags.pipeline) else pipe.source_folder)
    refuse_inside(flags.data, output, "--output_dir")
    data = load(flags.data, framed_for(pipe, flags))
    check_data(pipe, data)
    extractor = load_extractor(flags.features, pipe.device, flags.feature_size, flags.inception_weights)

    # The real images are the same for every seed, so that their features stay cached.
    rows = np.resize(np.random.default_rng(0).permutation(len(data)), flags.num_samples)
    steps = pipe.config.num_inference_steps if flags.num_inference_steps is None else flags.num_inference_steps
    guidance = pipe.config.guidance_scale if flags.guidance_scale is None else flags.guidance_scale
    first, last = (len(rows) * place // ranks for place in (rank, rank + 1))
    with mixed_precision(pipe, flags):
        call: dict[str, Any] = {"num_inference_steps": steps, "guidance_scale": guidance}
        images = generate_like(pipe, data, rows[first:last], flags.seed, first, flags.batch_size, **call)
    if state:
        images = np.concatenate(gather_object([images]))
        state.destroy_process_group()
    if rank:
        return

    output.mkdir(parents=True, exist_ok=True)
    metrics = measure(flags, pipe, data, extractor, rows, images)
    metrics["Copies of training images"] = copies = check_copying(images, data, pipe.device, output / NEAREST_SHEET)
    result = {
        "weights": card.weights_digest(pipe.source_folder),
        "data": hub_id(flags.dataset_name) or f"local data {data.digest[:8]}",
        "features": extractor.name,
        "num_samples": len(rows),
        "num_real": min(len(rows), len(data)),
        "steps": steps,
        "guidance": guidance,
        "seed": flags.seed,
        "metrics": {name: float(f"{value:.4g}") for name, value in metrics.items()},
    }
    store(result, output)
    if (output / "model_index.json").exists():
        card.write_card(output)
    if data.skipped:
        print(skip_report(data))
    print(f"{len(rows):,} samples against {result['num_real']:,} real images, {steps} steps, guidance {guidance}:")
    print("\n".join(f"  {value:10.4g}  {name}" for name, value in metrics.items()))
    if copies > 0.01:
        print(f"Warning: {copies:.0%} of the samples are near copies of training images.")
    print(f"Results: {output / card.RESULTS}\nNearest training images: {output / NEAREST_SHEET}")
