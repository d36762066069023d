"""Saved pipelines with a chosen history, made without training."""

import json

from helpers import tiny_pipeline

from mmdit_diffusers.hub.card import weights_digest

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


def save(folder, step=1, shift=0.0, **training):
    """`shift` makes other weights."""
    pipe = tiny_pipeline()
    pipe.transformer.output.bias.data += shift
    facts = [["Data", "40 images"], ["Steps", f"{step:,}"], ["Seed", 0]]
    pipe.register_to_config(training={"facts": facts} | training)
    pipe.save_pretrained(folder)
    return folder


def measured(share):
    return {"share": share, "samples": 0 if share is None else 64}


def evaluate(folder, share, data="local data f397f935"):
    """Leave what `mmdit evaluate` leaves."""
    result = {"weights": weights_digest(folder), "data": data, "num_samples": 200, "steps": 4, "guidance": 1}
    (folder / "evaluation.json").write_text(json.dumps([result | {"metrics": {"Copies of training images": share}}]))
    return folder


def change_record(folder, **training):
    index = json.loads((folder / "model_index.json").read_text())
    index["training"] = (index["training"] or {}) | training
    (folder / "model_index.json").write_text(json.dumps(index))
