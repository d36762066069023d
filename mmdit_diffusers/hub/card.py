"""The model card, written from what a saved folder holds."""

import math
import re
import statistics
from pathlib import Path

from huggingface_hub import EvalResult, ModelCard, ModelCardData
from safetensors import safe_open

from ..pipeline_mmdit import (
    ADAPTER,
    ADAPTER_RECORD,
    CARD,
    INDEX,
    LOSS_PLOT,
    RESULTS,
    SAMPLES,
    Json,
    call_inputs,
    current_results,
    folder_copies,
    read_record,
    sealed,
    some_of,
    was_edited,
    weight_files,
)
from ..pipeline_mmdit import weights_digest as weights_digest
from ..storage import atomically
from .adapter import is_adapter_alone
from .files import is_pipeline, shared_pictures, store_license, training_record

COMPANIONS = (CARD, SAMPLES, LOSS_PLOT, RESULTS)  # they describe a pipeline, which loads without them
TEMPLATE = Path(__file__).with_name("card_template.md")
MOST_CLASSES = 200


def plain(value: object) -> str:
    """Text that Markdown, HTML and tables show as it is."""
    text = " ".join(str(value).split())
    return re.sub(r"[\\`*\[\]<>|&~$#{}!@:]|(?<!\w)_|_(?!\w)|(?<=www)\.", lambda match: f"&#{ord(match[0])};", text)


def literal(value: object) -> str:
    """A Python literal that cannot close the code block around it."""
    return repr(value).replace("`", "\\x60")


def count_parameters(model_folder: Path) -> int:
    count = 0
    for path in weight_files(model_folder):
        with safe_open(path, "np") as file:
            count += sum(math.prod(file.get_slice(key).get_shape()) for key in file.offset_keys())
    return count


def example_attributes(attributes: list[Json]) -> Json:
    examples = {}
    for attribute in attributes:
        if attribute["kind"] == "number":
            examples[attribute["name"]] = float(f"{statistics.median(attribute['knots']):.3g}")
        elif attribute["kind"] == "category":
            examples[attribute["name"]] = attribute["values"][0]
        else:
            examples[attribute["name"]] = attribute["values"][:1]
    return examples


def describe_attribute(attribute: Json) -> str:
    if attribute["kind"] == "number":
        return f"a number; trained on {attribute['knots'][0]:.4g} to {attribute['knots'][-1]:.4g}"
    return f"{'one' if attribute['kind'] == 'category' else 'any'} of {some_of(attribute['values'])}"


def control_shape(model: Json) -> tuple[int, ...]:
    if model["upsample_from"]:
        return model["in_channels"], *model["upsample_from"]
    control = model["control"]
    size = model["sample_size"]
    sides = [size, size] if isinstance(size, int) else size
    return len(control["mean"]), *(side * control["factor"] for side in sides)


def example_prompt(training: Json) -> str:
    """One that the user gave as a flag, and never a caption from the data."""
    return training.get("example_prompt") or training.get("instance_prompt") or "a picture"


def example_arguments(index: Json, model: Json, training: Json) -> str:
    """What the snippet calls the pipeline with. It shows nothing of the training data but its conditions' names."""
    inputs = call_inputs(model, has_text_encoder=bool(index["text_encoder"][0]))
    arguments = []
    if "class_labels" in inputs:
        arguments.append(f"class_labels={literal(model['class_names'][:4])}")
    if "prompt" in inputs:
        arguments.append(literal(example_prompt(training)))
    if "prompt_embeds" in inputs:
        prefixes = [""] if index["guidance_scale"] == 1 else ["", "negative_"]
        for prefix in prefixes:
            arguments.append(f"{prefix}prompt_embeds=torch.zeros(1, 1, {model['text_dim']})")
            if model["pooled_dim"]:
                arguments.append(f"{prefix}pooled_prompt_embeds=torch.zeros(1, {model['pooled_dim']})")
    if "attributes" in inputs:
        arguments.append(f"attributes={literal(example_attributes(model['attributes']))}")
    if "control_image" in inputs:
        arguments.append(f"control_image=torch.zeros{(1, *control_shape(model))}")
    return ", ".join(arguments)


def task_of(model: Json) -> str:
    if model.get("upsample_from") or model.get("control"):
        return "image-to-image"
    if model.get("text_dim"):
        return "text-to-image"
    return "unconditional-image-generation"


def tags_of(model: Json, has_adapter: bool) -> list[str]:
    tags = ["mmdit", "ddpm" if model.get("prediction_type") == "epsilon" else "flow-matching"]
    if model.get("class_names"):
        tags.append("class-conditional")
    if has_adapter:
        tags.append("lora")
    return tags


def dataset_id(name: str) -> str:
    """The card's metadata wants an id for any data. A Hub id stays as it is."""
    return re.sub(r"[^\w./-]+", "-", name, flags=re.ASCII).strip("-./")


def eval_results(results: list[Json], task: str) -> list[EvalResult]:
    return [
        EvalResult(
            task_type=task,
            dataset_type=dataset_id(result["data"]),
            dataset_name=result["data"],
            metric_type=re.sub(r"\W+", "_", metric.lower()).strip("_"),
            metric_value=value,
            metric_name=f"{metric}, {result['num_samples']} samples",
        )
        for result in results
        for metric, value in result["metrics"].items()
    ]


def pipeline_sections(folder: Path, training: Json) -> tuple[Json, Json]:
    """The metadata and the template's values that only a pipeline has."""
    index = read_record(folder / INDEX)
    model = read_record(folder / "transformer" / "config.json")
    classes = model.get("class_names") or []
    results = current_results(folder)
    has_adapter = (folder / ADAPTER).exists()
    metadata = {
        "pipeline_tag": task_of(model),
        "tags": tags_of(model, has_adapter),
        "eval_results": eval_results(results, task_of(model)) or None,
    }
    values = {
        "index": index,
        "model": model,
        "parameters": count_parameters(folder / "transformer"),
        "arguments": example_arguments(index, model, training),
        "has_adapter": has_adapter,
        "classes": classes[:MOST_CLASSES],
        "more_classes": len(classes) - MOST_CLASSES,
        "attributes": {entry["name"]: describe_attribute(entry) for entry in model.get("attributes") or []},
        "results": results,
        "copies": folder_copies(folder),
    }
    return metadata, values


def adapter_sections(folder: Path, training: Json) -> tuple[Json, Json]:
    """Of an adapter of SD3 that is saved alone."""
    results = current_results(folder)
    metadata = {
        "pipeline_tag": "text-to-image",
        "tags": ["lora", "sd3", "flow-matching"],
        "instance_prompt": training.get("instance_prompt"),
        "eval_results": eval_results(results, "text-to-image") or None,
    }
    values = {
        "adapter": read_record(folder / ADAPTER_RECORD),
        "base": literal(training.get("base_model") or "PATH/OF/THE/BASE"),
        "arguments": literal(example_prompt(training)),
        "results": results,
        "copies": folder_copies(folder),
    }
    return metadata, values


def autoencoder_sections(folder: Path) -> tuple[Json, Json]:
    metadata = {"pipeline_tag": "image-to-image", "tags": ["vae"]}
    values = {"model": read_record(folder / "config.json"), "parameters": count_parameters(folder)}
    return metadata, values


def credited_once(parts: list[list[str]]) -> list[list[str]]:
    """A run credits its base, and takes over the base's own credits, which for SD3 say the same."""
    return [part for part in parts if part[0] != "base model" or sum(part[1:] == other[1:] for other in parts) == 1]


def render(folder: Path, location: str | None = None) -> str:
    """`location` is the repo that the snippet loads from; by default the folder that the card lies in."""
    training = training_record(folder)
    if is_pipeline(folder):
        name = "MMDiT"
        metadata, values = pipeline_sections(folder, training)
    elif is_adapter_alone(folder):
        name = "LoRA for Stable Diffusion 3"
        metadata, values = adapter_sections(folder, training)
    else:
        name = "Autoencoder"
        metadata, values = autoencoder_sections(folder)
    if location:
        name = location.rpartition("/")[2]
    if training.get("dataset"):
        metadata["datasets"] = [training["dataset"]]
    card = ModelCard.from_template(
        ModelCardData(
            library_name="diffusers",
            license=training.get("license", "unknown"),
            base_model=training.get("base_model"),
            model_name=name,
            **metadata,
        ),
        template_path=str(TEMPLATE),
        plain=plain,
        name=name,
        location=literal(location or "."),
        is_local=location is None,
        training=training,
        parts=credited_once(training.get("parts", [])),
        pictures=shared_pictures(folder),
        **values,
    )
    return sealed(re.sub(r"\n{3,}", "\n\n", card.content).strip())


def write_card(folder: Path) -> None:
    if not was_edited(folder / CARD):
        with atomically(folder / CARD) as partial:
            partial.write_text(render(folder), "utf-8")


def set_license(folder: Path, license_id: str) -> None:
    """Correct the licence of a saved model, in its record and in its card."""
    if training_record(folder).get("license") != license_id:
        store_license(folder, license_id)
        write_card(folder)
