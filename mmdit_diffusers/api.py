"""`train`: the only wiring, from what was asked to data, recipe, task, loop and saved pipeline."""

import contextlib
import itertools
import shlex
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from diffusers import AutoencoderKL

from .config.conversion import convert
from .config.file import read_config
from .config.training import OptimizationConfig, TrainConfig
from .data.fields import Batch
from .data.load import DataSource, reading_report, refuse_inside
from .data.source import Samples
from .engine.budget import Budget
from .engine.checkpoint import Checkpoint, Run
from .engine.copy_check import CopyCheck
from .engine.display import open_display
from .engine.endings import copies_lines, early_ending
from .engine.fast_paths import build_step, choose_wishes
from .engine.gathering import Gatherer
from .engine.hub_start import fetch_start, run_on_hub
from .engine.loop import Intervals, run_loop
from .engine.monitor import Monitor
from .engine.observer import RunObserver
from .engine.provenance import Provenance
from .engine.run_folder import RunFolder
from .engine.runtime import Runtime
from .engine.saving import Saver
from .engine.settings import describe_settings
from .engine.sharding import Sharding, sharded, wants_sharding
from .engine.signals import deferring_signals
from .engine.state import TrainState
from .engine.step import Step
from .engine.trackers import choose_trackers, start_tracker
from .engine.validation import Validation, split_held_out
from .engine.watch import Watch
from .errors import UserError
from .hardware import is_out_of_memory
from .hub.backups import Backups
from .hub.uploads import Uploads
from .inputs import Inputs, load_inputs
from .pipeline import MMDiTPipeline
from .pretrained import hub_id
from .recipe.defaults import choose_recipe
from .tasks import Task
from .tasks.autoencoding import AutoencodingTask
from .tasks.encoding import Source, build_source
from .tasks.generation import GenerationTask

BUILDING = threading.Lock()


@dataclass(frozen=True)
class TrainResult:
    pipeline: MMDiTPipeline | AutoencoderKL | None  # on the training device; None on all processes but the first
    output_dir: Path
    steps: int


@dataclass(frozen=True)
class Job:
    """A run, as one start of the command sees it."""

    config: TrainConfig
    runtime: Runtime
    inputs: Inputs
    run: Run
    budget: Budget
    folder: RunFolder
    uploads: Uploads
    backups: Backups
    trackers: list[str]
    dataset_id: str | None  # on the Hub, for the card
    started_at: float


def train(*, data: DataSource | None = None, **flags: object) -> TrainResult:
    """Train a model, or carry on the run that `output_dir` holds.

    Args:
        data: Images that are already in memory: arrays, a torch `Dataset` or a `datasets.Dataset`.
        flags: Any flag of `mmdit train`, such as `train_data_dir="photos"` or `max_train_minutes=5`.

    An interrupt saves the run, and is then raised as usual. The same call carries on from there.
    """
    started_at = time.time()
    config = configure(flags)
    runtime = Runtime(config.device.mixed_precision)
    steps = run_training(config, runtime, started_at, data)
    folder = config.output.output_dir
    if not runtime.is_main:
        return TrainResult(None, folder, steps)
    with building_models():
        if config.model.objective == "vae":
            return TrainResult(AutoencoderKL.from_pretrained(folder).to(runtime.device), folder, steps)
        pipe = MMDiTPipeline.from_pretrained(folder, dtype=None if runtime.precision == "no" else "auto")
        return TrainResult(pipe.placed_on(runtime.device), folder, steps)


def configure(flags: dict[str, object]) -> TrainConfig:
    """As on the command line, the flags win over the file that `config` names."""
    path = convert("config", flags.pop("config", None), Path | None)
    if isinstance(path, Path):
        flags = read_config(path) | flags
    return TrainConfig.from_flags(flags)


def run_training(config: TrainConfig, runtime: Runtime, started_at: float, data: DataSource | None = None) -> int:
    """Returns the step that the run has reached. A budget in minutes counts from `started_at`."""
    if data is not None and (config.data.train_data_dir or config.data.dataset_name):
        raise UserError("Give only one of `data`, `train_data_dir` and `dataset_name`.")
    refuse_inside(config.data.train_data_dir, config.output.output_dir, "--output_dir")
    folder = RunFolder(config.output.output_dir, config.output.checkpoints_total_limit, runtime.say)
    with contextlib.closing(folder), using_threads(config.device.num_threads), explaining_memory_errors():
        job, start = open_job(config, runtime, folder, started_at, data)
        if start and job.budget.is_spent(start.progress):
            steps = start.progress.step
            last = start.folder
            runtime.on_main(lambda: folder.publish(start.folder, steps))  # a kill may have come just before that
            remedy = early_ending(job.budget, start.progress) or "A longer budget extends it."
            runtime.say(f"This run is already finished, at step {steps}. {remedy}")
        else:
            steps, stop_signal = fit(job, start)
            last = folder.checkpoint_path(steps)
            if stop_signal:
                runtime.on_main(lambda: job.backups.finish(last))
                signal.raise_signal(stop_signal)  # for whatever handled it before
                return steps
        runtime.on_main(lambda: conclude(job, last))
        return steps


def open_job(
    config: TrainConfig, runtime: Runtime, folder: RunFolder, started_at: float, data: DataSource | None
) -> tuple[Job, Checkpoint | None]:
    """Make every check that can refuse the run, and only then write to its folder."""
    trackers = choose_trackers(config.output.report_to)
    runtime.on_main(folder.claim)
    source = config.data.train_data_dir if data is None else data
    asked = config.output.resume_from_checkpoint
    began_in_0_2 = runtime.on_main(lambda: folder.began_in_0_2(asked))
    with building_models():
        inputs = load_inputs(config, source, began_in_0_2)
    runtime.say(f"Data: {inputs.data.summary()}")
    for line in reading_report(inputs.data):
        runtime.say(line)

    settings = describe_settings(config, inputs)
    if runtime.any(runtime.on_main(lambda: settings) != settings):
        raise UserError("The machines of this run have different data or settings.")
    start = runtime.on_main(lambda: folder.find_start(asked, settings))
    backups = Backups(config.hub, folder.path, runtime.say)
    runtime.on_main(backups.prepare)
    from_hub = runtime.on_main(lambda: run_on_hub(backups, start, settings, asked))
    if from_hub:
        run = from_hub
    elif start:
        run = start.run
    else:
        run = runtime.on_main(lambda: Run(uuid.uuid4().hex, settings, choose_recipe(config, inputs, runtime.machine())))
    batch_size = run.recipe.batching.batch_size
    check_global_batch(batch_size, config.optimization, runtime)

    uploads = Uploads(config.hub, folder.path, runtime.say)
    runtime.on_main(lambda: uploads.prepare(run.id))
    runtime.on_main(lambda: folder.begin(run))
    if from_hub:
        start = runtime.on_main(lambda: fetch_start(backups, folder))
    overfitting = None if config.hub.allow_copies else run.recipe.overfitting
    budget = Budget.of(config.budget, inputs.data.total, batch_size, overfitting)
    is_bundled = source is None and not config.data.dataset_name
    dataset_id = "mnist" if is_bundled else hub_id(config.data.dataset_name)
    return Job(config, runtime, inputs, run, budget, folder, uploads, backups, trackers, dataset_id, started_at), start


def fit(job: Job, start: Checkpoint | None) -> tuple[int, int]:
    """Returns the step that was reached, and the signal that ended it early, or 0."""
    config = job.config
    runtime = job.runtime
    recipe = job.run.recipe
    task = build_task(job)
    samples = task.samples
    held_out = None
    if recipe.batching.held_out:
        samples, held_out = split_held_out(task, job.inputs, recipe.batching.held_out)
    source = build_source(samples, recipe.batching, runtime.device, runtime.rank, runtime.processes)
    provenance = Provenance(config, job.inputs, job.run, runtime, job.dataset_id)
    runtime.wait_for_all()  # for slower caches

    is_sharded = wants_sharding(config.device.shard, task.model, recipe, runtime)
    wishes = choose_wishes(config.device, task.model, job.budget, runtime.device, is_sharded)
    if wishes.recomputation:
        task.enable_gradient_checkpointing()
    with sharded(task.model, task.repeated_parts(), runtime) if is_sharded else contextlib.nullcontext() as sharding:
        state = build_state(job, task, sharding, start)
        runtime.say(f"Watch it: {shlex.join(['mmdit', 'demo', str(job.folder.path)])}")
        trial_batches = [task.draw(*source.batch(index)) for index in range(2)]
        step = build_step(config, wishes, task, state, runtime, trial_batches)
        observer = runtime.on_each(lambda: build_observer(job, task, step, source, held_out, provenance))
        if state.progress.sources:
            source.load_state_dict(state.progress.sources)
        with contextlib.closing(source.batches(state.progress.step)) as batches:
            stop_signal = train_on(itertools.starmap(task.draw, batches), job, step, observer)
    return state.progress.step, stop_signal


def train_on(batches: Iterator[Batch], job: Job, step: Step, observer: RunObserver) -> int:
    """Returns the signal that ended it early, or 0."""
    runtime = job.runtime
    output = job.config.output
    progress = step.state.progress
    intervals = Intervals(output.checkpointing_steps, output.validation_steps)
    [progress.seconds] = runtime.largest(progress.seconds + time.time() - job.started_at)
    with deferring_signals() as stop, observer.monitor:
        stop_signal = run_loop(step, batches, job.run.recipe.schedule, job.budget, intervals, runtime, observer, stop)
    if stop_signal:
        observer.monitor.display.note(f"Stopped at step {progress.step}. Run the same command to carry on.")
    else:
        runtime.say(f"Trained {progress.step:,} steps in {progress.seconds / 60:.1f} minutes.")
        if reason := early_ending(job.budget, progress):
            runtime.say(reason)
    return stop_signal


def build_state(job: Job, task: Task, sharding: Sharding | None, start: Checkpoint | None) -> TrainState:
    runtime = job.runtime
    recipe = job.run.recipe
    replicas = sharding.replicas if sharding else runtime.everyone
    state = TrainState(
        task.model, recipe.optimization, runtime.device, runtime.precision, recipe.guide, replicas, sharding
    )
    if start:
        state.restore(start, runtime)
        runtime.say(f"Resuming from {start.folder}, at step {state.progress.step}.")
    runtime.say(f"Model: {describe_size(task)}; {recipe.summary()}")
    layout = f", sharded over {runtime.processes_here}" if sharding else ""
    runtime.say(f"Device: {runtime.describe()}{layout}, mixed precision {runtime.precision}")
    if sharding and runtime.processes_here == 1:
        runtime.say("Sharding is among a machine's processes, so with one it saves no memory.")
    return state


def conclude(job: Job, last_checkpoint: Path) -> None:
    folder = job.folder.path
    for line in copies_lines(folder, job.config.hub.allow_copies):
        job.runtime.say(line)
    if picture := job.folder.latest_picture():
        job.runtime.say(f"Samples: {picture}")
    job.runtime.say(f"{'Autoencoder' if job.run.recipe.autoencoding else 'Pipeline'}: {folder}")
    try:
        job.uploads.finish()
    finally:  # a model that is refused must not be lost with the disk
        job.backups.finish(last_checkpoint)


def build_task(job: Job) -> Task:
    recipe = job.run.recipe
    runtime = job.runtime
    with building_models():
        torch.default_generator.manual_seed(recipe.batching.seed)
        if recipe.autoencoding:
            return AutoencodingTask(recipe, job.inputs.data, runtime.device)
        prompts = job.config.output.validation_prompts
        return GenerationTask(recipe, job.inputs, runtime.device, runtime.precision, prompts, runtime.say)


def build_observer(
    job: Job, task: Task, step: Step, source: Source, held_out: Samples | None, provenance: Provenance
) -> RunObserver:
    output = job.config.output
    runtime = job.runtime
    state = step.state
    validation = None
    if held_out and runtime.is_main:
        data = job.inputs.held_out or job.inputs.data
        pass_size = len(source.share) // step.passes
        validation = Validation(task, data, held_out, output.validation_features, runtime, pass_size)
    trackers = [start_tracker(name, job.folder.path, job.run.settings) for name in job.trackers if runtime.is_main]
    display = open_display(visible=runtime.is_main)
    status_folder = job.folder.path if runtime.is_main else None
    monitor = Monitor(job.budget, state.progress, job.run.recipe.batching.batch_size, display, trackers, status_folder)
    copy_check = None
    # A paired model that gives its pictures back from as little as a mask holds them too.
    if (task.draws_new_pictures or job.inputs.data.is_paired) and runtime.is_main:
        copy_check = CopyCheck(task, job.inputs.data, runtime.device)
    watch = None
    if copy_check and job.budget.overfitting:
        watch = Watch(job.budget.overfitting, copy_check)
    gatherer = Gatherer(state, runtime, job.folder)
    saver = Saver(task, state, runtime, gatherer, job.folder, provenance, monitor, copy_check, output.previews)
    return RunObserver(
        state,
        lambda: runtime.gather(source.state_dict()),
        gatherer,
        monitor,
        validation,
        watch,
        saver,
        job.uploads,
        job.backups,
    )


def check_global_batch(batch_size: int, asked: OptimizationConfig, runtime: Runtime) -> None:
    """A run keeps its global batch on any number of processes."""
    each, left_over = divmod(batch_size, runtime.processes * asked.gradient_accumulation_steps)
    if left_over or asked.train_batch_size not in (None, each):
        raise UserError(
            f"This run has a global batch of {batch_size}, which must equal --train_batch_size"
            f" ({asked.train_batch_size or 'any whole number'}) x processes ({runtime.processes})"
            f" x --gradient_accumulation_steps ({asked.gradient_accumulation_steps})."
        )


def describe_size(task: Task) -> str:
    total = sum(weight.numel() for weight in task.model.parameters())
    trained = sum(weight.numel() for weight in task.model.parameters() if weight.requires_grad)
    if trained < total:
        return f"{total / 1e6:.2f}M parameters, {trained / 1e6:.2f}M of them trained"
    return f"{total / 1e6:.2f}M parameters"


@contextlib.contextmanager
def building_models() -> Iterator[None]:
    """One thread at a time: new layers draw from torch's global generator, and loading patches all layers."""
    with BUILDING, torch.random.fork_rng(devices=[]):
        yield


@contextlib.contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            "Out of memory. Checkpoints that were saved are intact. Run again with a higher"
            " --gradient_accumulation_steps (and --train_batch_size lower to match), with --gradient_checkpointing,"
            " or on several GPUs with --shard."
        ) from error
