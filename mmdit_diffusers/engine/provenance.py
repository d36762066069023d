"""What a saved model says of how it was made. This is published, so it holds no path, and nothing from the data."""

import contextlib
from pathlib import Path

from huggingface_hub import ModelCard

from ..config.training import TrainConfig
from ..hub.card import CARD
from ..inputs import Inputs
from ..pipeline_mmdit import Copies, worst_copies
from ..pretrained import hub_id
from ..storage import Json
from .budget import Progress
from .checkpoint import Run
from .runtime import Runtime


class Provenance:
    """Building it may ask the Hub for licences, which a save after a signal would have no time for."""

    def __init__(self, config: TrainConfig, inputs: Inputs, run: Run, runtime: Runtime, dataset: str | None) -> None:
        self.run = run
        self.runtime = runtime
        self.data_summary = inputs.data.summary()
        # What a base has memorised survives fine-tuning, and the new data would not reveal it.
        self.base_copies = inputs.base.known_copies() if inputs.base else None
        self.constant: dict[str, Json] = {
            "run": run.id,
            "license": config.hub.license,
            "dataset": dataset,
            "base_model": hub_id(config.model.base),
            "parts": credit_parts(config, inputs),
        }
        if config.data.instance_prompt:  # a flag and not data, and the model is of no use without it
            self.constant["instance_prompt"] = config.data.instance_prompt
        if config.output.validation_prompts:
            self.constant["example_prompt"] = config.output.validation_prompts[0]

    def record(self, progress: Progress, copies: Copies | None) -> dict[str, Json]:
        recipe = self.run.recipe
        optimizer = "Muon and AdamW" if recipe.optimization.muon else "AdamW"
        facts = [
            ["Data", self.data_summary],
            ["Steps", f"{progress.step:,}"],
            ["Batch", recipe.batching.batch_size],
            ["Optimizer", f"{optimizer}, peak rate {recipe.schedule.learning_rate:.2g}"],
            ["Mixed precision", self.runtime.precision],
            ["Seed", recipe.batching.seed],
            ["Compute", f"{progress.seconds / 60:.1f} minutes on {self.runtime.describe()}"],
        ]
        if progress.falls_back:
            facts.append(["Weights", f"of step {progress.kept_step:,}, before it began to copy"])
        record = self.constant | {"facts": facts}
        if copies:
            record["copies"] = worst_copies(copies, self.base_copies)
        return record


def credit_parts(config: TrainConfig, inputs: Inputs) -> list[list[str]]:
    """Role, public name and licence of each pretrained part."""
    sources = {
        "base model": config.model.base,
        "autoencoder": config.model.vae,
        "text encoder": inputs.text_encoder_source,
    }
    parts = [
        [role, hub_id(source) or "a local folder", licence_of(source)] for role, source in sources.items() if source
    ]
    if inputs.base and inputs.base.config.training:
        parts += inputs.base.config.training.get("parts", [])
    return parts


def licence_of(source: str) -> str:
    with contextlib.suppress(Exception):  # the card is optional, and may be anything
        card = ModelCard.load(hub_id(source) or Path(source, CARD).expanduser())
        return str(card.data.get("license_name") or card.data.license or "unknown")
    return "unknown"
