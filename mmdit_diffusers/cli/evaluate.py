"""`mmdit evaluate`: draw samples like the real images, measure them, and keep the results."""

import os
from pathlib import Path

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from ..data.cache import Dataset
from ..data.load import load, reading_report, refuse_inside
from ..errors import UserError
from ..evaluation.generation import generate_like
from ..evaluation.measuring import Evaluator
from ..evaluation.reporting import Setting, nearest_sheet, store_result, summary
from ..hub import card
from ..pipeline import MMDiTPipeline
from ..pipeline_mmdit import INDEX, RESULTS, copies_too_much, weights_digest
from ..pretrained import hub_id
from .flags import EvaluateFlags
from .loading import framed_for, known_classes, mixed_precision, open_pipeline

NEAREST_SHEET = "nearest_training_images.png"  # shows training images, so it is never pushed


def join_processes(flags: EvaluateFlags) -> PartialState | None:
    """The group of processes that a launcher started, if one did."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return None
    return PartialState(cpu=flags.device == "cpu" or not torch.accelerator.is_available())


def open_with_digest(source: str, device: str | torch.device | None) -> tuple[MMDiTPipeline, str]:
    """The pipeline, and the digest of the very weights that it holds: a run may replace its files at any time."""
    folder = Path(source).expanduser()
    while True:
        digest = weights_digest(folder)
        pipe = open_pipeline(source, device)
        assert pipe.source_folder is not None
        if pipe.source_folder != folder:  # a snapshot from the Hub, which never changes
            return pipe, weights_digest(pipe.source_folder)
        if weights_digest(folder) == digest:
            return pipe, digest


def load_real_images(pipe: MMDiTPipeline, flags: EvaluateFlags) -> Dataset:
    data = load(flags.data, framed_for(pipe, flags))
    if pipe.transformer.config.text_dim and not data.captions:
        raise UserError(f"The pipeline follows captions, but the data is {data.summary()}.")
    if pipe.class_names:
        known_classes(pipe, data)
    return data


def describe(flags: EvaluateFlags, pipe: MMDiTPipeline, weights: str, evaluator: Evaluator) -> Setting:
    steps = flags.num_inference_steps
    if steps is None:
        steps = pipe.config.num_inference_steps
    guidance = flags.guidance_scale
    if guidance is None:
        guidance = pipe.config.guidance_scale
    return Setting(
        weights=weights,
        data=hub_id(flags.dataset_name) or f"local data {evaluator.data.digest[:8]}",
        features=evaluator.extractor.name if evaluator.extractor else None,
        num_samples=len(evaluator.rows),
        num_real=len(evaluator.real_rows),
        steps=steps,
        guidance=guidance,
        seed=flags.seed,
    )


def draw(flags: EvaluateFlags, pipe: MMDiTPipeline, evaluator: Evaluator, setting: Setting, share: slice) -> np.ndarray:
    with mixed_precision(pipe, flags):
        return generate_like(
            pipe,
            evaluator.data,
            evaluator.rows[share],
            seed=setting.seed,
            first=share.start,
            batch_size=flags.batch_size,
            num_inference_steps=setting.steps,
            guidance_scale=setting.guidance,
        )


def draw_together(
    flags: EvaluateFlags, pipe: MMDiTPipeline, evaluator: Evaluator, setting: Setting, processes: PartialState
) -> np.ndarray:
    """Each process draws its share, and all get the whole."""
    if len(set(gather_object([setting.weights]))) > 1:
        raise UserError(f"The weights in {flags.pipeline} changed while the processes loaded them; run this again.")
    start = setting.num_samples * processes.process_index // processes.num_processes
    stop = setting.num_samples * (processes.process_index + 1) // processes.num_processes
    samples = draw(flags, pipe, evaluator, setting, slice(start, stop))
    return np.concatenate(gather_object([samples]))


def run(flags: EvaluateFlags) -> None:
    processes = join_processes(flags)
    pipe, weights = open_with_digest(flags.pipeline, processes.device if processes else flags.device)
    assert pipe.source_folder is not None
    output = flags.output_dir or (Path("evaluation") if hub_id(flags.pipeline) else pipe.source_folder)
    refuse_inside(flags.data, output, "--output_dir")
    data = load_real_images(pipe, flags)
    evaluator = Evaluator(data, flags.num_samples, pipe.device)
    evaluator.use_features(flags.features, flags.feature_size, flags.inception_weights)
    setting = describe(flags, pipe, weights, evaluator)

    if processes is None:
        samples = draw(flags, pipe, evaluator, setting, slice(0, flags.num_samples))
    else:
        samples = draw_together(flags, pipe, evaluator, setting, processes)
        processes.destroy_process_group()
        if not processes.is_main_process:
            return

    clip_model = None
    if pipe.transformer.config.text_dim and flags.clip_model != "none":
        clip_model = flags.clip_model
    evaluation = evaluator.measure(samples, by_class=len(pipe.class_names) > 1, clip_model=clip_model)

    store_result(output / RESULTS, setting, evaluation)
    nearest_sheet(samples, data.images, evaluation.copies).save(output / NEAREST_SHEET)
    if (output / INDEX).exists():
        card.write_card(output)

    for line in reading_report(data):
        print(line)
    print(summary(setting, evaluation))
    if copies_too_much(evaluation.copies.share):
        print(f"Warning: {evaluation.copies.share:.1%} of the samples are copies of training images.")
    if weights_digest(pipe.source_folder) != weights:
        print(f"The weights in {flags.pipeline} have changed meanwhile; these figures are the earlier ones'.")
    print(f"Results: {output / RESULTS}")
    print(f"Nearest training images: {output / NEAREST_SHEET}")
