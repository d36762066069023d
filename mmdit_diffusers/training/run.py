"""The only wiring: from flags to data, model, objective, loop and saved pipeline."""

import functools
import math
import shutil
from dataclasses import asdict
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint as recompute

from .. import hardware
from ..config.training import TrainFlags
from ..data.batches import Batches
from ..data.load import refuse_inside, skip_report
from ..errors import UserError
from ..hub import card
from ..hub.uploads import Uploads
from .budget import Budget, Progress
from .checkpoint import Checkpoint, RunFolder
from .loop import Loop
from .monitor import Monitor
from .optimizer import Optimizer
from .parts import Parts
from .plan import RECOMPUTE_PARAMETERS, Plan, choose_plan
from .products import AutoencoderProduct, PipelineProduct, Product
from .saving import Saver
from .step import GraphedStep, Step
from .team import Team
from .validation import Validation

COMPILE_SECONDS, COMPILE_STEPS = 8 * 60, 20_000  # shorter runs would not win back about a minute of compiling


def process_share(flags: TrainFlags, plan: Plan, team: Team) -> range:
    """This process's part of the global batch, which a run keeps on any number of processes."""
    ways = team.size * flags.gradient_accumulation_steps
    if plan.batch_size % ways or plan.batch_size != ways * (flags.train_batch_size or plan.batch_size // ways):
        raise UserError(
            f"This run has a global batch of {plan.batch_size}, which must equal --train_batch_size"
            f" ({flags.train_batch_size or 'any whole number'}) x processes ({team.size})"
            f" x --gradient_accumulation_steps ({flags.gradient_accumulation_steps})."
        )
    size = plan.batch_size // team.size
    return range(team.rank * size, (team.rank + 1) * size)


def build_step(flags: TrainFlags, team: Team, plan: Plan, budget: Budget, product: Product, batches: Batches) -> Step:
    model: Any = product.model
    optimizer = Optimizer(
        model,
        plan.muon,
        flags.max_grad_norm,
        (0.9, plan.beta2),
        plan.weight_decay,
        torch.bfloat16 if team.precision == "bf16" else torch.float32,
        plan.whiten,
    )
    network = getattr(model, "vae", model)
    large = sum(weight.numel() for weight in model.parameters()) >= RECOMPUTE_PARAMETERS
    on_cuda = team.device.type == "cuda"
    can_graph = on_cuda and team.size == 1
    long_run = (budget.seconds or math.inf) >= COMPILE_SECONDS and (budget.steps or math.inf) >= COMPILE_STEPS
    can_compile = on_cuda and torch.cuda.get_device_capability(team.device)[0] >= 8 and bool(shutil.which("cc"))

    def chosen(flag: bool | None, default: bool) -> bool:
        return default if flag is None else flag

    if chosen(flags.gradient_checkpointing, large):
        network.enable_gradient_checkpointing(
            functools.partial(recompute, use_reentrant=False, preserve_rng_state=False)
        )
    if chosen(flags.compile, can_compile and (long_run or large)):
        (model.compile_repeated_blocks if network is model else model.compile)()
    if flags.cuda_graph and not can_graph:
        raise UserError("--cuda_graph needs a single process on a CUDA device.")
    parts = flags.gradient_accumulation_steps
    kind = GraphedStep if chosen(flags.cuda_graph, can_graph and parts == 1 and not large) else Step
    return kind(team.accelerator, model, product.objective(batches.null), optimizer, parts)


def plan_budget(flags: TrainFlags, plan: Plan, samples: int) -> Budget:
    by_epochs = math.ceil((flags.num_train_epochs or 0) * samples / plan.batch_size)
    steps = min(filter(None, [flags.max_train_steps, by_epochs]), default=None)
    return Budget(steps, flags.max_train_minutes and 60 * flags.max_train_minutes)


def fit(
    parts: Parts, plan: Plan, budget: Budget, team: Team, folder: RunFolder, start: Checkpoint | None, uploads: Uploads
) -> int:
    flags, progress = parts.flags, start.progress if start else Progress()
    share = process_share(flags, plan, team)
    torch.manual_seed(flags.seed)
    product: Product = (AutoencoderProduct if flags.objective == "vae" else PipelineProduct)(parts, plan, team)
    samples, at_once = product.samples(parts.data), len(share) // flags.gradient_accumulation_steps
    validation = Validation(parts, product, samples, team, at_once) if flags.validation_steps else None
    dropout = 0.0 if flags.distill_from else flags.condition_dropout
    batches = Batches(samples, team.device, plan.batch_size, share, flags.seed, flags.random_flip, dropout)
    team.largest(0)  # wait for slower caches here, where nothing times out
    step = build_step(flags, team, plan, budget, product, batches)
    if start:
        team.lead(lambda: start.load_into(step.optimizer.tensors()))
        team.share(step.optimizer.tensors().values())
        if progress.scaler:
            step.scaler.load_state_dict(progress.scaler)
        team.say(f"Resuming from {start.folder}, at step {progress.step}.")
    total, trained = sum(weight.numel() for weight in product.model.parameters()), len(step.optimizer.weights)
    adapter = f", {trained / 1e6:.2f}M of them trained" if flags.rank else ""
    team.say(f"Model: {total / 1e6:.2f}M parameters{adapter}; {plan.summary()}")
    team.say(f"Device: {team.size} x {hardware.describe(team.device)}, mixed precision {team.precision}")
    team.accelerator.init_trackers("logs", {key: str(value) for key, value in parts.settings.items()})
    monitor = Monitor(team, budget, progress, plan.batch_size)
    saver = Saver(parts, plan, product, step, monitor, folder, uploads)
    team.lead(lambda: saver.credits)  # this may ask the Hub, which a save after a signal has no time for

    with monitor.bar, team.catching_signals():
        signal = Loop(flags, team, plan, budget, progress, batches, step, monitor, saver, validation).run()
    if signal:
        monitor.note(f"Stopped at step {progress.step}. Run the same command to carry on.")
    else:
        team.say(f"Trained {progress.step:,} steps in {progress.seconds / 60:.1f} minutes.")
        if saver.latest_picture:
            team.say(f"Samples: {saver.latest_picture}")
    return signal


def train(flags: TrainFlags, team: Team) -> int:
    """Returns 0 at the end of the budget, or the number of the signal that stopped it."""
    refuse_inside(flags.train_data_dir, flags.output_dir, "--output_dir")
    folder, uploads = RunFolder(flags.output_dir, flags.checkpoints_total_limit), Uploads(flags, flags.output_dir)
    try:
        team.lead(folder.claim)
        team.lead(uploads.prepare)
        parts = Parts.load(flags)
        team.say(f"Data: {parts.data.summary()}")
        if parts.data.skipped:
            team.say(skip_report(parts.data))
        if team.largest(team.lead(lambda: parts.settings) != parts.settings)[0]:
            raise UserError("The machines of this run have different data or settings.")
        start = team.lead(lambda: folder.find_start(flags.resume_from_checkpoint, parts.settings, team.say))
        plan = Plan(**start.run["plan"]) if start else team.lead(lambda: choose_plan(parts, team))
        process_share(flags, plan, team)  # refuse another global batch before anything is written
        budget = plan_budget(flags, plan, len(parts.data))
        team.lead(lambda: folder.begin({"settings": parts.settings, "plan": asdict(plan)}, team.say))

        if start and budget.is_spent(start.progress):
            team.lead(lambda: folder.ensure_published(start))
            team.say(f"This run is already finished, at step {start.progress.step}. A longer budget extends it.")
            if (flags.output_dir / card.SAMPLES).exists():
                team.say(f"Samples: {flags.output_dir / card.SAMPLES}")
        elif signal := fit(parts, plan, budget, team, folder, start, uploads):
            return signal
        team.say(f"{'Autoencoder' if flags.objective == 'vae' else 'Pipeline'}: {flags.output_dir}")
        team.lead(uploads.finish)
        return 0
    finally:
        folder.lock.release()
