"""Train Stable Diffusion 3's dual-stream transformer on your own images, and share it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import train
    from .evaluation.generation import generators
    from .modeling_mmdit import MMDiTTransformer2DModel
    from .pipeline import MMDiTPipeline

__all__ = ["MMDiTPipeline", "MMDiTTransformer2DModel", "generators", "train"]
_HOMES = {
    "MMDiTPipeline": ".pipeline",
    "MMDiTTransformer2DModel": ".modeling_mmdit",
    "generators": ".evaluation.generation",
    "train": ".api",
}


def __getattr__(name: str) -> Any:
    # Importing diffusers takes seconds, which `mmdit --help` and the image decoders should not pay.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
