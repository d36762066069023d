"""With real weights: are prompts encoded as in transformers, and does the text-image score prefer right captions?"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers
from diffusers import FlowMatchEulerDiscreteScheduler
from harness import report
from PIL import Image, ImageOps

from mmdit_diffusers import MMDiTPipeline, MMDiTTransformer2DModel
from mmdit_diffusers.evaluation.clip import ClipScorer
from mmdit_diffusers.pretrained import load_text_encoder

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIGLIP = "google/siglip-base-patch16-224"
PROMPTS = ["a cat", "a red three left of a blue seven, drawn by hand on black paper", "flag: France"]


def relative_difference(name: str) -> float:
    """The largest, between our batch and the library's own call on each prompt alone."""
    encoder, tokenizer = load_text_encoder(name)
    model = MMDiTTransformer2DModel(text_dim=encoder.config.hidden_size, num_layers=1)
    embeds, masks = MMDiTPipeline(model, FlowMatchEulerDiscreteScheduler(), None, encoder, tokenizer).encode_prompt(
        PROMPTS
    )
    whole = transformers.AutoModel.from_pretrained(name, dtype="float32")
    own_tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    differences = []
    for prompt, ours, mask in zip(PROMPTS, embeds, masks, strict=True):
        tokens = own_tokenizer(prompt, padding="max_length" if name == SIGLIP else False, return_tensors="pt")
        theirs = getattr(whole, "text_model", whole)(**tokens).last_hidden_state[0, : mask.sum()]
        differences.append(((ours[mask] - theirs).abs().max() / theirs.abs().max()).item())
    return max(differences)


def caption_scores(data: Path, count: int) -> list[dict[str, object]]:
    scorer = ClipScorer(SIGLIP, torch.device("cpu"))
    classes = sorted(path for path in data.iterdir() if path.is_dir())
    captions = [f"a photo of {folder.name}" for folder in classes]
    rows = []
    for index, folder in enumerate(classes):
        pictures = [Image.open(path).convert("RGB") for path in sorted(folder.iterdir())[:count]]
        pixels = np.stack([ImageOps.fit(picture, (128, 128)) for picture in pictures])
        wrong = [captions[(index + 1 + place % (len(classes) - 1)) % len(classes)] for place in range(count)]
        right_score = scorer.score(pixels, count * [captions[index]])
        rows.append({"class": folder.name, "right caption": right_score, "wrong ones": scorer.score(pixels, wrong)})
    return rows


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="photographs in class folders")
    parser.add_argument("--count", type=int, default=4, help="photographs of each class")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/benchmarks"))
    args = parser.parse_args()
    rows = [{"encoder": name, "relative difference": relative_difference(name)} for name in (LANGUAGE_MODEL, SIGLIP)]
    report(rows, args.output_dir, "encoders")
    report(caption_scores(args.data, args.count), args.output_dir, "caption-scores")


if __name__ == "__main__":
    main()
