"""Whether models keep transparency and measured bands, follow outlines and numbers, and give data worth training on."""

import argparse
import csv
from pathlib import Path

import numpy as np
import tifffile
import torch
import torch.nn.functional as F
from harness import report, run, words
from judge import Judge
from PIL import Image

from mmdit_diffusers import MMDiTPipeline, train
from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data.encoded import to_unit
from mmdit_diffusers.data.load import load, load_split
from mmdit_diffusers.pictures import grid
from mmdit_diffusers.pipeline_mmdit import to_pil

SIDE = 32
SAMPLES = 200
BAND_MEANS = (2600, 900, 1500, 220, 3100)
BAND_SPREADS = (420, 260, 90, 35, 300)
EDGE_STRENGTH = 0.15


def trained(args: argparse.Namespace, name: str, **flags: object) -> MMDiTPipeline:
    pipe = train(output_dir=args.output_dir / name, max_train_minutes=args.minutes, **flags).pipeline
    pipe.set_progress_bar_config(disable=True)
    return pipe


def draw(pipe: MMDiTPipeline, **call: object) -> torch.Tensor:
    return pipe(**call, generator=torch.Generator().manual_seed(0), output_type="pt").images.cpu()


def transparency(args: argparse.Namespace) -> list[dict]:
    reading = {"channels": 4, "resolution": [SIDE]}
    pipe = trained(args, "transparency", train_data_dir=args.sprites, **reading)
    real = load(args.sprites, DataConfig(**reading))
    rows = np.random.default_rng(0).permutation(len(real))[:SAMPLES]
    samples = draw(pipe, class_labels=real.conditions[rows])
    grid(to_pil(samples[:48]), 12).save(args.output_dir / "transparency.png")
    opacities = {"real": to_unit(real.images[rows])[:, 3], "samples": samples[:, 3]}
    return [
        {"pixels of": name, "clear": share(opacity < 0.02), "opaque": share(opacity > 0.98)}
        for name, opacity in opacities.items()
    ]


def share(mask: torch.Tensor) -> float:
    return mask.float().mean().item()


def write_scans(folder: Path, count: int = 600) -> np.ndarray:
    """12-bit scans of five bands, which mix three smooth fields. Some have a hot pixel, which the result lacks."""
    generator = torch.Generator().manual_seed(0)
    fields = [F.interpolate(torch.randn(count, 1, n, n, generator=generator), SIDE, mode="bicubic") for n in (3, 6, 12)]
    mixed = torch.cat(fields, 1).movedim(1, 3) @ torch.randn(3, len(BAND_MEANS), generator=generator)
    mixed += 0.05 * torch.randn(mixed.shape, generator=generator)
    scans = (mixed / mixed.std((0, 1, 2))).numpy() * BAND_SPREADS + BAND_MEANS
    scans = scans.round().clip(0, 4095).astype(np.uint16)
    folder.mkdir(parents=True)
    for index, scan in enumerate(scans.copy()):
        if index % 50 == 0:
            scan[5, 7] = 4095
        tifffile.imwrite(folder / f"{index}.tif", scan, photometric="minisblack", planarconfig="contig")
    return scans


def bands(args: argparse.Namespace) -> list[dict]:
    real = write_scans(args.output_dir / "scans")
    pipe = trained(args, "bands", train_data_dir=args.output_dir / "scans")
    samples = pipe.pixel_format.to_units(draw(pipe, num_images_per_prompt=SAMPLES).movedim(1, 3).numpy())
    return [
        {
            "band": band,
            "real mean": real[..., band].mean(),
            "mean": samples[..., band].mean(),
            "real spread": real[..., band].std(),
            "spread": samples[..., band].std(),
        }
        for band in range(real.shape[3])
    ]


def edges(images: torch.Tensor) -> torch.Tensor:
    """(B, 1, H, W): where some channel differs from the next pixel's."""
    padded = F.pad(images, (0, 1, 0, 1), mode="replicate")
    change = torch.hypot(padded[..., 1:, :-1] - images, padded[..., :-1, 1:] - images)
    return change.amax(1, keepdim=True) > EDGE_STRENGTH


def agreement(first: torch.Tensor, second: torch.Tensor) -> float:
    """The F1 score of two sets of edge pixels."""
    return 2 * share(first & second) / (share(first) + share(second))


def outlines(args: argparse.Namespace) -> list[dict]:
    reading = DataConfig(resolution=[SIDE], channels=3)
    pictures = to_unit(load(args.sprites, reading).images[:])
    folder = args.output_dir / "pairs"
    for name, images in {"pictures": pictures, "outlines": edges(pictures).float()}.items():
        (folder / name).mkdir(parents=True)
        for index, image in enumerate(to_pil(images)):
            image.save(folder / name / f"{index}.png")
    pipe = trained(args, "outlines", train_data_dir=folder, conditioning_image_column="outlines")

    held_out = to_unit(load_split(args.sprites, reading, held_out=True).images[:])
    held_out = held_out[np.random.default_rng(0).permutation(len(held_out))[:SAMPLES]]
    given = edges(held_out)
    samples = draw(pipe, control_image=given.float())
    lines = [*to_pil(given[:12].float()), *to_pil(samples[:12]), *to_pil(held_out[:12])]
    grid(lines, 12).save(args.output_dir / "outlines.png")
    drawn = edges(samples)
    return [{"F1 with the outline": agreement(drawn, given), "with another": agreement(drawn, given.roll(1, 0))}]


def ink(args: argparse.Namespace) -> list[dict]:
    """Training sees no digit whose ink lies in one of three gaps, and only those values are asked for."""
    digits = load(None, DataConfig())
    amounts = digits.images.mean((1, 2, 3)) / 255
    gaps = np.quantile(amounts, [[0.1, 0.2], [0.45, 0.55], [0.8, 0.9]])
    is_unseen = ((amounts[:, None] >= gaps[:, 0]) & (amounts[:, None] <= gaps[:, 1])).any(1)
    folder = args.output_dir / "digits"
    folder.mkdir(parents=True)
    with (folder / "metadata.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file_name", "label", "ink"])
        for row in np.flatnonzero(~is_unseen):
            Image.fromarray(digits.images[row, ..., 0]).save(folder / f"{row}.png")
            table.writerow([f"{row}.png", digits.class_names[digits.conditions[row]], amounts[row]])
    pipe = trained(args, "ink", train_data_dir=folder, attribute_columns=["ink"])

    rng = np.random.default_rng(0)
    asked = rng.choice(amounts[is_unseen], SAMPLES)
    labels = rng.integers(len(pipe.class_names), size=SAMPLES)  # at random, so that the class gives no hint
    samples = draw(pipe, class_labels=labels, attributes=[{"ink": amount} for amount in asked])
    drawn = samples.mean((1, 2, 3)).numpy()
    return [{"correlation": np.corrcoef(asked, drawn)[0, 1], "relative error": np.abs(drawn / asked - 1).mean()}]


def synthetic_data(args: argparse.Namespace) -> list[dict]:
    """A classifier that is trained on exported samples, beside one that is trained on the real images."""
    pipe = trained(args, "synthetic", train_data_dir=args.labelled)
    exported = args.output_dir / "exported"
    flags = words(output=exported, guidance_scale=1, num_images_per_prompt=args.exported // len(pipe.class_names))
    command = ["-c", "from mmdit_diffusers.cli import main; main()", "sample", args.output_dir / "synthetic", *flags]
    run(*command, log=args.output_dir / "exported.log")
    test = load_split(args.labelled, DataConfig(), held_out=True)
    rows = []
    for name, source in {"real": args.labelled, "samples": exported}.items():
        data = load(source, DataConfig())
        assert data.class_names == test.class_names
        score = Judge(data).score(to_unit(test.images[:]), torch.from_numpy(test.conditions))
        rows.append({"trained on": name, "images": len(data), "accuracy on the real test set": score["accuracy"]})
    return rows


def main() -> None:
    parts = {part.__name__: part for part in (transparency, bands, outlines, ink, synthetic_data)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--sprites", type=Path, help="transparent pictures in class folders, under train/ and test/")
    parser.add_argument("--labelled", type=Path, help="labelled images with a test split")
    parser.add_argument("--exported", type=int, default=20_000, help="samples for the classifier")
    parser.add_argument("--minutes", type=float, default=2, help="for each model")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/conditions"))
    args = parser.parse_args()
    for name in args.parts:
        report(parts[name](args), args.output_dir, name)


if __name__ == "__main__":
    main()
