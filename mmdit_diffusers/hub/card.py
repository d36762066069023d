"""The model card, written from what a saved folder holds."""

import hashlib
import math
import re
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData
from safetensors import safe_open

from ..storage import atomically, digest_file, digest_values, read_json

CARD, SAMPLES, LOSS_PLOT, RESULTS = "README.md", "samples.png", "loss.png", "evaluation.json"
ADAPTER = "pytorch_lora_weights.safetensors"
COMPANIONS = (CARD, SAMPLES, LOSS_PLOT, RESULTS)
TEMPLATE = Path(__file__).with_name("card_template.md")
SEAL = "<!-- Generated card {}. Once edited, it is never overwritten. -->"
MOST_CLASSES = 200


def plain(value: object) -> str:
    """Text that Markdown, HTML and tables show as it is."""
    text = " ".join(str(value).split())
    return re.sub(r"[\\`*\[\]<>|&~$#{}!@:]|(?<!\w)_|_(?!\w)|(?<=www)\.", lambda match: f"&#{ord(match[0])};", text)


def literal(value: object) -> str:
    """A Python literal that cannot close the code block around it."""
    return repr(value).replace("`", "\\x60")


def sealed(text: str) -> str:
    return f"{text}\n\n{SEAL.format(hashlib.sha256(text.encode()).hexdigest()[:16])}\n"


def was_edited(path: Path) -> bool:
    if not path.exists():
        return False
    text = path.read_text("utf-8", errors="replace")
    # A repo created on the Hub's website starts with a licence and nothing else.
    blank = re.fullmatch(r"\s*(---\s*license: \S+\s*---)?\s*", text)
    return not blank and text != sealed(text.rpartition("\n\n")[0])


def weight_files(model: Path) -> list[Path]:
    """One whole set of a model's weights: the plain one, or else its first variant."""
    files = sorted(model.glob("diffusion_pytorch_model*.safetensors"), key=lambda path: (path.name.count("."), path))
    return [path for path in files if re.sub(r"\d{5}", "", path.name) == re.sub(r"\d{5}", "", files[0].name)]


def weights_digest(folder: Path) -> str:
    return digest_values([digest_file(path) for path in weight_files(folder / "transformer")])


def count_parameters(model: Path) -> int:
    count = 0
    for path in weight_files(model):
        with safe_open(path, "np") as file:
            count += sum(math.prod(file.get_slice(key).get_shape()) for key in file.offset_keys())
    return count


def current_results(folder: Path) -> list[dict[str, Any]]:
    """The evaluations of these very weights; training on makes earlier ones void."""
    results = read_json(folder / RESULTS) if (folder / RESULTS).exists() else []
    digest = weights_digest(folder) if results else None
    return [result for result in results if result["weights"] == digest]


def render(folder: Path, location: str | None = None) -> str:
    """`location` is where the snippet loads from; by default the folder that the card lies in."""
    is_pipeline = (folder / "model_index.json").exists()
    model_folder = folder / "transformer" if is_pipeline else folder
    model = read_json(model_folder / "config.json")
    index = read_json(folder / "model_index.json") if is_pipeline else {}
    training = index.get("training") or model.get("_training") or {}
    classes, results = model.get("class_names") or [], current_results(folder) if is_pipeline else []
    has_adapter = (folder / ADAPTER).exists()

    arguments = [f"class_labels={literal(classes[:4])}"] if classes else []
    if model.get("text_dim"):
        embeds = f"prompt_embeds=torch.zeros(1, 1, {model['text_dim']})"
        embeds += f", pooled_prompt_embeds=torch.zeros(1, {model['pooled_dim']})" * bool(model["pooled_dim"])
        arguments = [literal(training.get("prompt", "a picture")) if index["text_encoder"][0] else embeds]
    if small := model.get("upsample_from"):
        arguments.append(f"image=torch.zeros(1, {model['in_channels']}, {small[0]}, {small[1]})")
    task = "text-to-image" if model.get("text_dim") else "unconditional-image-generation"
    process = "ddpm" if model.get("prediction_type") == "epsilon" else "flow-matching"
    tags = ["mmdit", process, *["class-conditional"] * bool(classes), *["lora"] * has_adapter]
    name = (location or "").rpartition("/")[2] or ("MMDiT" if is_pipeline else "Autoencoder")
    metadata = ModelCardData(
        library_name="diffusers",
        pipeline_tag="image-to-image" if small or not is_pipeline else task,
        tags=tags if is_pipeline else ["vae"],
        license=training.get("license", "unknown"),
        datasets=[training["dataset"]] if training.get("dataset") else None,
        base_model=training.get("base_model"),
        model_name=name,
        eval_results=[
            EvalResult(task, result["data"], result["data"], re.sub(r"\W+", "_", key.lower()).strip("_"), value,
                       metric_name=f"{key}, {result['num_samples']} samples")
            for result in results
            for key, value in result["metrics"].items()
        ] or None,
    )  # fmt: skip
    card = ModelCard.from_template(
        metadata,
        template_path=str(TEMPLATE),
        plain=plain,
        name=name,
        location=literal(location or "."),
        is_local=location is None,
        arguments=", ".join(arguments),
        base=literal(training.get("base_model") or "BASE_MODEL") if has_adapter else None,
        index=index,
        model=model,
        parameters=f"{count_parameters(model_folder):,}",
        classes=classes[:MOST_CLASSES],
        more_classes=len(classes) - MOST_CLASSES,
        training=training,
        results=results,
        pictures=[picture for picture in (SAMPLES, LOSS_PLOT) if (folder / picture).exists()],
    )
    return sealed(re.sub(r"\n{3,}", "\n\n", card.content).strip())


def write_card(folder: Path) -> None:
    if not was_edited(folder / CARD):
        with atomically(folder / CARD) as partial:
            partial.write_text(render(folder), "utf-8")
