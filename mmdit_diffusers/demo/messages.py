"""Errors that a user can mend, as messages on the page."""

import functools
import html
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import gradio as gr

from ..errors import UserError
from ..modeling_mmdit import ModelError
from ..pipeline_mmdit import PipelineError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def with_messages(handler: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(handler)
    def handle(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return handler(*args, **kwargs)
        except (UserError, PipelineError, ModelError, OSError) as error:
            # Gradio shows a message as HTML, and this one may quote a class, a prompt or a file's name.
            raise gr.Error(html.escape(str(error)), print_exception=False) from error

    return handle
