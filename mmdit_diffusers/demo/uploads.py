"""The files that people give the page."""

from pathlib import Path

import gradio as gr

from ..data.images import upright_size
from ..errors import UserError
from . import limits


def upload_field(label: str, elem_id: str) -> gr.File:
    """Gradio's image field would change the file, and takes neither depth nor bands."""
    return gr.File(label=f"{label} (up to {limits.MOST_UPLOAD_MEGABYTES} MB)", height=160, elem_id=elem_id)


def checked_upload(name: str) -> Path:
    path = Path(name)
    try:
        height, width = upright_size(path)
    except Exception as error:  # decoders raise many kinds
        raise UserError(f"{path.name} is no picture that can be read.") from error
    if height * width > limits.MOST_UPLOAD_PIXELS:
        raise UserError(f"{path.name} has {height * width:,} pixels, and the limit is {limits.MOST_UPLOAD_PIXELS:,}.")
    return path
