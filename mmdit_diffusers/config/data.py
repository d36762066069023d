"""How images are read. simple-parsing takes each field's help from the comment above it."""

from dataclasses import dataclass, field
from pathlib import Path

from ..errors import UserError
from .checks import check_range

INTERPOLATION_MODES = ("bicubic", "bilinear", "box", "hamming", "lanczos", "nearest", "nearest_exact")


@dataclass(kw_only=True)
class DataConfig:
    """How images are read."""

    # mnist, fashion_mnist, cifar10, or the id of a data set on the Hub.
    dataset_name: str | None = None
    # The column of a table that holds the images or their file names.
    image_column: str | None = None
    # The column that holds captions. Default: text, caption or prompt.
    caption_column: str | None = None
    # The column that holds classes. "folder" makes every folder a class; "none" ignores labels and captions.
    label_column: str | None = None
    # One number, or a height and a width. Default: the images' own size, up to 64 pixels (256 with --vae).
    resolution: list[int] = field(default_factory=list)
    # 1 for grey, 3 for colour. Default: 1 if every image is grey.
    channels: int | None = None
    # Crop images of another shape at the centre; with false, fit them whole on the background.
    center_crop: bool = True
    # How images are resized: bicubic, bilinear, box, hamming, lanczos, or nearest, which keeps pixel art crisp.
    image_interpolation_mode: str = "bicubic"
    # The colour behind transparent pixels, as a name or #rrggbb.
    background: str = "white"
    # The share of unusable samples that is skipped rather than stopping the run.
    max_skipped: float = 0.05
    # Where decoded images are kept. Default: $MMDIT_CACHE, or ~/.cache/mmdit_diffusers.
    cache_dir: Path | None = None

    def __post_init__(self) -> None:
        check_range(self, "resolution", 1, 4096)
        check_range(self, "max_skipped", 0, 1)
        if len(self.resolution) > 2:
            raise UserError("--resolution takes one number, or a height and a width.")
        if self.channels not in (None, 1, 3):
            raise UserError(f"--channels must be 1 or 3, not {self.channels}.")
        if self.image_interpolation_mode not in INTERPOLATION_MODES:
            modes = ", ".join(INTERPOLATION_MODES)
            raise UserError(
                f"--image_interpolation_mode must be one of {modes}, not {self.image_interpolation_mode!r}."
            )
        if self.caption_column and self.label_column:
            raise UserError("A model follows captions or classes: give --caption_column or --label_column, not both.")

    @property
    def unconditional(self) -> bool:
        return self.label_column == "none"

    @property
    def names_a_condition(self) -> bool:
        return bool(self.caption_column or self.label_column) and not self.unconditional
