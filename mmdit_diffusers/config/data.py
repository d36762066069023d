"""How images are read. simple-parsing takes each field's help from the comment above it."""

from dataclasses import dataclass, field
from pathlib import Path

from ..errors import UserError
from .checks import check_range

INTERPOLATION_MODES = ("bicubic", "bilinear", "box", "hamming", "lanczos", "nearest", "nearest_exact")
ATTRIBUTE_KINDS = ("number", "category", "tags")
MAX_CHANNELS = 512


def parse_attribute(word: str) -> tuple[str, str | None]:
    name, colon, kind = word.rpartition(":")
    if colon and kind in ATTRIBUTE_KINDS:
        return name, kind
    return word, None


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
    # Columns of numbers, categories or lists of tags to follow. Where the guess is wrong, write NAME:category,
    # NAME:number or NAME:tags.
    attribute_columns: list[str] = field(default_factory=list)
    # The column, or the folder with the same file names, that holds the picture which each image follows.
    conditioning_image_column: str | None = None
    # The caption of every image that has none. Folders are then not classes.
    instance_prompt: str | None = None
    # One number, or a height and a width. Default: the images' own size, up to 64 pixels (256 with --vae).
    resolution: list[int] = field(default_factory=list)
    # 1 for grey, 3 for colour, 4 to keep transparency. Default: 1 if every image is grey, and all measured bands.
    channels: int | None = None
    # Crop images of another shape at the centre; with false, fit them whole on the background.
    center_crop: bool = True
    # Keep each image's shape, as the nearest of a few that have about the area of --resolution.
    aspect_buckets: bool = False
    # How images are resized: bicubic, bilinear, box, hamming, lanczos, or nearest, which keeps pixel art crisp.
    image_interpolation_mode: str = "bicubic"
    # The colour behind transparent pixels, as a name or #rrggbb.
    background: str = "white"
    # The share of unusable samples that is skipped rather than stopping the run.
    max_skipped: float = 0.05
    # Read, decode and encode the data while training, with no cache. --dataset_name may then be the URL of tar or
    # parquet shards, such as https://example.com/train-{000..127}.tar.
    streaming: bool = False
    # All the classes of a stream whose files do not list them. Default: those of its first samples.
    class_names: list[str] = field(default_factory=list)
    # Where decoded images are kept. Default: $MMDIT_CACHE, or ~/.cache/mmdit_diffusers.
    cache_dir: Path | None = None

    def __post_init__(self) -> None:
        check_range(self, "resolution", 1, 4096)
        check_range(self, "max_skipped", 0, 1)
        if len(self.resolution) > 2:
            raise UserError("--resolution takes one number, or a height and a width.")
        check_range(self, "channels", 1, MAX_CHANNELS)
        if self.image_interpolation_mode not in INTERPOLATION_MODES:
            modes = ", ".join(INTERPOLATION_MODES)
            raise UserError(
                f"--image_interpolation_mode must be one of {modes}, not {self.image_interpolation_mode!r}."
            )
        if self.caption_column and self.label_column:
            raise UserError("A model follows captions or classes: give --caption_column or --label_column, not both.")
        if self.instance_prompt is not None and not self.instance_prompt.strip():
            raise UserError("--instance_prompt is empty; give it a text, or leave it out.")
        if self.instance_prompt and self.label_column and not self.unconditional:
            raise UserError("A model follows captions or classes: give --instance_prompt or --label_column, not both.")
        if self.streaming and self.aspect_buckets:
            raise UserError("--aspect_buckets needs every image's shape in advance; leave it or --streaming out.")
        if self.class_names and not self.streaming:
            raise UserError("--class_names is for --streaming; without that, the classes are found in the data.")
        self.check_distinct_columns()

    def check_distinct_columns(self) -> None:
        names = [parse_attribute(word)[0] for word in self.attribute_columns]
        if not all(names):
            raise UserError("--attribute_columns has an empty name.")
        columns = [*names, self.image_column, self.caption_column, self.conditioning_image_column]
        if not self.unconditional:
            columns.append(self.label_column)
        for column in filter(None, columns):
            if columns.count(column) > 1:
                raise UserError(f"The column {column!r} is given twice; a column can serve one purpose.")

    @property
    def attributes(self) -> dict[str, str | None]:
        """Each attribute's name, with its kind if that is given."""
        return dict(map(parse_attribute, self.attribute_columns))

    @property
    def has_extras(self) -> bool:
        """Whether samples have more than an image with its class or caption."""
        return bool(self.attribute_columns or self.conditioning_image_column)

    @property
    def unconditional(self) -> bool:
        return self.label_column == "none"

    @property
    def guesses_a_condition(self) -> bool:
        """Whether columns with no usual name must be accounted for, since the user has not said what to follow."""
        return not (self.unconditional or self.attribute_columns or self.instance_prompt)

    @property
    def names_a_condition(self) -> bool:
        return bool(self.caption_column or self.label_column) and not self.unconditional
