"""What a checkpoint holds besides the training state, and sending it to the Hub."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from .. import hardware
from ..hub import card
from ..hub.uploads import Uploads
from ..pretrained import hub_id
from ..storage import atomically
from .checkpoint import RunFolder
from .monitor import Monitor
from .parts import Parts
from .plan import Plan
from .products import Product
from .step import Step


@dataclass
class Saver:
    parts: Parts
    plan: Plan
    product: Product
    step: Step
    monitor: Monitor
    folder: RunFolder
    uploads: Uploads
    latest_picture: Path | None = None

    @cached_property
    def credits(self) -> list[list[str]]:
        return self.parts.credits()

    def record(self) -> dict[str, Any]:
        """What the model card says. It is published, so it holds no path."""
        flags, plan, progress, team = self.parts.flags, self.plan, self.monitor.progress, self.monitor.team
        facts = {
            "Data": self.parts.data.summary(),
            "Steps": f"{progress.step:,}",
            "Batch": plan.batch_size,
            "Optimizer": f"{'Muon and AdamW' if plan.muon else 'AdamW'}, peak rate {plan.learning_rate:.2g}",
            "Mixed precision": team.precision,
            "Seed": flags.seed,
            "Compute": f"{progress.seconds / 60:.1f} minutes on {team.size} x {hardware.describe(team.device)}",
        }
        return {
            "license": flags.license,
            "dataset": hub_id(flags.dataset_name) if flags.train_data_dir or flags.dataset_name else "mnist",
            "base_model": hub_id(flags.base),
            "facts": [list(fact) for fact in facts.items()],
            "parts": self.credits,
        }

    def draw_preview(self, target: Path) -> None:
        step = self.monitor.progress.step
        try:
            picture = self.product.preview(self.step.optimizer.averaged)
        except (FloatingPointError, torch.OutOfMemoryError) as error:  # no picture is worth a checkpoint
            self.monitor.note(f"No preview at step {step}: {error}")
            return
        self.latest_picture = self.folder.path / "previews" / f"step-{step}.png"
        with atomically(self.latest_picture) as partial:
            picture.save(partial, "png")
        if self.product.previews_are_public:
            picture.save(target / card.SAMPLES)
            self.latest_picture = self.folder.path / card.SAMPLES

    def __call__(self, in_a_hurry: bool) -> None:
        """After a signal there are only seconds left, and none for pictures or uploads."""
        progress = self.monitor.progress

        def export(target: Path) -> None:
            self.product.save(self.step.optimizer.averaged, target, self.record())
            if progress.losses and not in_a_hurry:
                self.monitor.plot(target / card.LOSS_PLOT)
            if self.parts.flags.previews and not in_a_hurry:
                self.draw_preview(target)
            card.write_card(target)

        progress.scaler = self.step.scaler.state_dict()
        checkpoint = self.folder.save(progress, self.step.optimizer.tensors(), export)
        if not in_a_hurry and not self.monitor.budget.is_spent(progress):
            self.uploads.offer(checkpoint)
