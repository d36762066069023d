"""The model sizes, and the configs that they stand for."""

from dataclasses import dataclass

from ..storage import Json


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    tokens: int  # about how many patches an image is cut into
    conv_channels: int
    mlp_kernel: int = 1  # above 1, the MLPs see neighbouring patches and are a quarter narrower
    head_width: int | None = None  # by default it follows the width

    @property
    def parameters(self) -> float:
        """Roughly."""
        return 36 * self.layers * self.width**2

    def config(self) -> dict[str, Json]:
        head_width = self.head_width or (64 if self.width >= 256 else 32)
        return {
            "num_layers": self.layers,
            "num_attention_heads": self.width // head_width,
            "attention_head_dim": head_width,
            "conv_channels": self.conv_channels,
            "gaussian_head": True,
            "mlp_kernel_size": self.mlp_kernel,
            "mlp_ratio": 3.0 if self.mlp_kernel > 1 else 4.0,
            "qk_norm": self.layers > 4,  # deep models need it to stay stable
        }


SIZES = {
    "micro": Size(layers=2, width=64, tokens=64, conv_channels=32, mlp_kernel=3),
    "tiny": Size(layers=3, width=96, tokens=64, conv_channels=32, mlp_kernel=3),
    "mini": Size(layers=6, width=160, tokens=64, conv_channels=48),
    "small": Size(layers=8, width=256, tokens=256, conv_channels=64),
    "base": Size(layers=12, width=384, tokens=256, conv_channels=64),
    "large": Size(layers=16, width=640, tokens=256, conv_channels=128),
    "xl": Size(layers=14, width=1024, tokens=1024, conv_channels=128),
    "xxl": Size(layers=18, width=1280, tokens=1024, conv_channels=128),
}
AUTOMATIC = ("micro", "tiny", "mini", "small", "base", "large")
ARTICLE_PRESETS = ("tutorial", "dit")
RECOMPUTE_PARAMETERS = 400e6  # from here on, gradient checkpointing is the default


def autoencoder_config(size: list[int], channels: int, on_cpu: bool) -> dict[str, Json]:
    widths = [16, 32, 64] if on_cpu else [64, 128, 256]  # each after the first halves a side
    return {
        "sample_size": size,
        "in_channels": channels,
        "out_channels": channels,
        "latent_channels": 4 if channels == 1 else 8,
        "block_out_channels": widths,
        "down_block_types": ["DownEncoderBlock2D"] * len(widths),
        "up_block_types": ["UpDecoderBlock2D"] * len(widths),
        "layers_per_block": 1,
        "norm_num_groups": widths[0] // 4,
        "mid_block_add_attention": False,
    }
