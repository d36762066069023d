"""`mmdit evaluate`: draw samples like the real images, measure them, and keep the results."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from tqdm import tqdm

from ..data.cache import Dataset
from ..data.formats import Formats
from ..data.load import check_usable, load_split, reading_report, refuse_inside
from ..errors import UserError
from ..evaluation.features import Extractor, fitting_dinov2_side, load_extractor
from ..evaluation.generation import default_batch_size, generate_classes, generate_like
from ..evaluation.measuring import Evaluation, Evaluator, against_statistics
from ..evaluation.reporting import Setting, forecast, nearest_sheet, partner_sheet, store_result, summary
from ..evaluation.samples import Collector, Pace, Samples, write_sample_batch
from ..evaluation.statistics import STANDARD, Statistics
from ..hub import card
from ..hub.adapter import is_adapter_alone
from ..pipeline import MMDiTPipeline
from ..pipeline_mmdit import INDEX, RESULTS, copies_too_much, weights_digest
from ..pretrained import hub_id
from ..storage import digest_file
from .flags import EvaluateFlags
from .loading import framed_for, known_classes, mixed_precision, open_pipeline

NEAREST_SHEET = "nearest_training_images.png"  # shows training images, so it is never pushed


def join_processes(flags: EvaluateFlags) -> PartialState | None:
    """The group of processes that a launcher started, if one did."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return None
    return PartialState(cpu=flags.device == "cpu" or not torch.accelerator.is_available())


def open_with_digest(flags: EvaluateFlags, device: str | torch.device | None) -> tuple[MMDiTPipeline, Path, str]:
    """The pipeline, its folder, and the digest of the very weights that it holds: a run may replace them any time."""
    folder = Path(flags.pipeline).expanduser()
    while True:
        digest = weights_digest(folder)
        pipe = open_pipeline(flags.pipeline, device, flags.mixed_precision)
        if pipe.source_folder is None:
            raise UserError(f"Results are kept with a pipeline's folder; make one of {folder} with `mmdit convert`.")
        if pipe.source_folder != folder:  # a snapshot from the Hub, which never changes
            return pipe, pipe.source_folder, weights_digest(pipe.source_folder)
        if weights_digest(folder) == digest:
            return pipe, folder, digest


def load_real_images(pipe: MMDiTPipeline, flags: EvaluateFlags) -> Dataset | None:
    if not (flags.data or flags.dataset_name):
        if set(pipe.inputs) - {"class_labels"}:
            raise UserError(f"The pipeline takes {' and '.join(pipe.inputs)}, which must come from --data.")
        return None
    if unknown := sorted(flags.attributes.keys() - {attribute.name for attribute in pipe.attributes}):
        raise UserError(f"The pipeline has no attributes {unknown}; leave out --attribute_columns, to read its own.")
    data = load_split(flags.data, framed_for(pipe, flags), held_out=False, formats=Formats.of_pipeline(pipe))
    assert data is not None
    if pipe.transformer.config.control and not data.is_paired:  # first, since they may have counted as unusable
        raise UserError("The pipeline follows pictures; name their column or folder with --conditioning_image_column.")
    check_usable(data, flags)
    if pipe.transformer.config.text_dim and not data.captions:
        raise UserError(f"The pipeline follows captions, but the data is {data.summary()}.")
    if pipe.class_names:
        known_classes(pipe, data)
    return data


def check_saved_files(flags: EvaluateFlags, pipe: MMDiTPipeline) -> None:
    """Before the hours that it may take to fill them."""
    for flag, path in [("--save_samples", flags.save_samples), ("--save_reference", flags.save_reference)]:
        refuse_inside(flags.data, path, flag)
        if path and (path.suffix != ".npz" or path.exists()):
            raise UserError(f"{flag} {path} must be a new file whose name ends in .npz.")
    if flags.save_samples and pipe.image_shape[0] not in (1, 3) and not pipe.pixel_format.alpha:
        raise UserError("Other evaluators take only RGB. For all bands, use `mmdit sample --output FILE.npz`.")


def choose_extractor(pipe: MMDiTPipeline, flags: EvaluateFlags) -> Extractor:
    channels, *sides = pipe.image_shape
    name = flags.features
    size = flags.feature_size
    if name is None and (flags.standard or flags.reference):
        name = STANDARD
    elif name is None:
        name = "dinov2"
        size = size or fitting_dinov2_side(max(sides))
    alpha = pipe.pixel_format.alpha
    return load_extractor(name, pipe.device, size, flags.inception_weights, channels=channels, alpha=alpha)


def read_reference(path: Path, pipe: MMDiTPipeline, extractor: Extractor) -> Statistics:
    reference = Statistics.read(path, extractor.name)
    channels, height, width = pipe.image_shape
    _, length = extractor.features(np.zeros((1, height, width, channels), np.uint8)).shape
    if len(reference.mean) != length:
        raise UserError(f"--reference {path} has {len(reference.mean)} features, not {length}.")
    return reference


@dataclass
class Job:
    """One evaluation, against real images, their statistics, or both."""

    flags: EvaluateFlags
    pipe: MMDiTPipeline
    evaluator: Evaluator | None
    extractor: Extractor | None
    reference: Statistics | None
    processes: PartialState | None

    @classmethod
    def prepare(cls, flags: EvaluateFlags, pipe: MMDiTPipeline, processes: PartialState | None) -> "Job":
        data = load_real_images(pipe, flags)
        whole_set = flags.standard and not flags.reference
        evaluator = Evaluator(data, flags.sample_count, pipe.device, whole_set) if data else None
        if evaluator and not evaluator.has_enough_for_features:
            if flags.reference or flags.save_reference:
                raise UserError(
                    f"{len(evaluator.real_rows)} distinct real images are too few for reference statistics."
                )
            return cls(flags, pipe, evaluator, None, None, processes)
        extractor = choose_extractor(pipe, flags)
        reference = read_reference(flags.reference, pipe, extractor) if flags.reference else None
        return cls(flags, pipe, evaluator, extractor, reference, processes)

    def describe(self, weights: str) -> Setting:
        flags = self.flags
        config = self.pipe.config
        sources = []
        if self.evaluator:
            sources.append(hub_id(flags.dataset_name) or f"local data {self.evaluator.data.digest[:8]}")
        if flags.reference:
            sources.append(f"statistics {digest_file(flags.reference)[:8]}")
        return Setting(
            weights=weights,
            data=" and ".join(sources),
            features=self.extractor.name if self.extractor else None,
            num_samples=flags.sample_count,
            num_real=len(self.evaluator.frechet_rows) if self.evaluator else None,
            steps=config.num_inference_steps if flags.num_inference_steps is None else flags.num_inference_steps,
            guidance=config.guidance_scale if flags.guidance_scale is None else flags.guidance_scale,
            seed=flags.seed,
        )

    def class_ids(self) -> np.ndarray | None:
        """The pipeline's id of each sample's class. Without data, the classes take turns."""
        if not self.pipe.class_names:
            return None
        if self.evaluator is None:
            return np.arange(self.flags.sample_count) % len(self.pipe.class_names)
        data = self.evaluator.data
        return self.pipe.class_ids(known_classes(self.pipe, data)).numpy()[data.conditions[self.evaluator.rows]]

    def tell_pace(self, pace: Pace) -> None:
        samples_each = self.flags.sample_count / (self.processes.num_processes if self.processes else 1)
        real_images = self.evaluator.uncached_images(self.extractor) if self.evaluator and self.extractor else 0
        is_standard = self.flags.standard or self.reference is not None or self.flags.features == STANDARD
        if line := forecast(pace.drawing * samples_each, pace.features * (samples_each + real_images), is_standard):
            tqdm.write(line)

    def collector(self, setting: Setting) -> Collector:
        pipe = self.pipe
        batch_size = self.flags.batch_size or default_batch_size(pipe)
        class_ids = self.class_ids()
        call = {"num_inference_steps": setting.steps, "guidance_scale": setting.guidance}

        def draw(places: slice) -> np.ndarray:
            with mixed_precision(pipe, self.flags):
                if self.evaluator is None:
                    return generate_classes(pipe, class_ids, places, setting.seed, **call)
                rows = self.evaluator.rows[places]
                return generate_like(pipe, self.evaluator.data, rows, setting.seed, places.start, batch_size, **call)

        return Collector(draw, setting.num_samples, batch_size, self.extractor, self.processes)

    def measure(self, samples: Samples) -> Evaluation:
        if self.evaluator is None:
            assert self.extractor and self.reference and samples.features is not None
            return against_statistics(samples.features, self.reference, self.extractor)
        scores_captions = self.pipe.transformer.config.text_dim and self.flags.clip_model != "none"
        return self.evaluator.measure(
            samples,
            self.extractor,
            self.reference,
            by_class=len(self.pipe.class_names) > 1,
            is_paired="control_image" in self.pipe.inputs,
            clip_model=self.flags.clip_model if scores_captions else None,
        )

    def report(self, samples: Samples, setting: Setting, output: Path) -> None:
        flags = self.flags
        if flags.save_samples:
            write_sample_batch(flags.save_samples, samples.pixels, self.pipe.pixel_format.alpha, self.class_ids())
            print(f"Samples: {flags.save_samples}")
        evaluation = self.measure(samples)
        store_result(output / RESULTS, setting, evaluation)
        if (output / INDEX).exists() or is_adapter_alone(output):
            card.write_card(output)
        print(summary(setting, evaluation))
        print(f"Results: {output / RESULTS}")
        if self.evaluator:
            self.report_on_data(self.evaluator, samples, evaluation, output)

    def report_on_data(self, evaluator: Evaluator, samples: Samples, evaluation: Evaluation, output: Path) -> None:
        data = evaluator.data
        if self.flags.save_reference and self.extractor:
            evaluator.real_statistics(self.extractor).write(self.flags.save_reference, self.extractor.name)
            print(f"Statistics of {len(evaluator.frechet_rows):,} real images: {self.flags.save_reference}")
        if evaluation.copies is None:
            partner_sheet(samples.pixels, data, evaluator.rows).save(output / NEAREST_SHEET)
            print(f"Samples beside their real partners: {output / NEAREST_SHEET}")
            return
        nearest_sheet(samples.pixels, data.images, evaluation.copies, data.has_alpha).save(output / NEAREST_SHEET)
        print(f"Nearest training images: {output / NEAREST_SHEET}")
        if copies_too_much(evaluation.copies.share):
            print(f"Warning: {evaluation.copies.share:.1%} of the samples are copies of training images.")


def run(flags: EvaluateFlags) -> None:
    processes = join_processes(flags)
    pipe, folder, weights = open_with_digest(flags, processes.device if processes else flags.device)
    output = flags.output_dir or (Path("evaluation") if hub_id(flags.pipeline) else folder)
    refuse_inside(flags.data, output, "--output_dir")
    check_saved_files(flags, pipe)
    job = Job.prepare(flags, pipe, processes)
    setting = job.describe(weights)
    if processes and len(set(gather_object([weights]))) > 1:
        raise UserError(f"The weights in {flags.pipeline} changed while the processes loaded them; run this again.")
    if job.evaluator and (processes is None or processes.is_main_process):
        for line in reading_report(job.evaluator.data):
            print(line)

    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=output) as file:  # the system's own folder for these may lie in memory
        samples = job.collector(setting).collect(file, job.tell_pace)
        if processes:
            processes.destroy_process_group()
        if samples is None:
            return
        job.report(samples, setting, output)
    if weights_digest(folder) != weights:
        print(f"The weights in {flags.pipeline} have changed meanwhile; these figures are the earlier ones'.")
