"""The whole page: Draw, and for a run, Watch."""

import html

import gradio as gr

from ..drawing.plans import Settings
from ..errors import UserError
from . import limits
from .models import Models
from .results import Workspace
from .studio import add_studio
from .watch import Watch

REFRESH_SECONDS = 2
IDLE_SECONDS = 0.02


def add_studio_of_run(models: Models, workspace: Workspace, defaults: Settings, seed: int) -> None:
    try:
        models.newest()
    except (UserError, OSError) as error:  # an autoencoder's run can be watched, but draws nothing
        gr.HTML(f"<p>{html.escape(str(error))}</p>")
        return
    add_studio(models, workspace, defaults, seed)


def add_later_studio(page: gr.Blocks, models: Models, workspace: Workspace, defaults: Settings, seed: int) -> None:
    """The controls follow from the pipeline, so they are laid out when there is one."""
    is_ready = gr.State(False)
    timer = gr.Timer(REFRESH_SECONDS)

    def look() -> tuple[bool, gr.Timer]:
        ready = models.is_ready()
        return ready, gr.Timer(active=not ready)

    gr.on([page.load, timer.tick], look, None, [is_ready, timer], show_progress="hidden")

    @gr.render(triggers=[page.load, is_ready.change], inputs=is_ready, show_progress="hidden")
    def lay_out(ready: bool) -> None:
        if ready:
            add_studio_of_run(models, workspace, defaults, seed)
        else:
            gr.HTML("<p>Drawing starts with the run's first checkpoint.</p>")


def build_page(models: Models, workspace: Workspace, defaults: Settings, seed: int) -> gr.Blocks:
    cleaning = (limits.KEPT_UPLOAD_SECONDS // 6, limits.KEPT_UPLOAD_SECONDS)  # how often, and from what age
    with gr.Blocks(title="mmdit demo", analytics_enabled=False, delete_cache=cleaning, fill_width=True) as page:
        gr.HTML(f"<h1>{html.escape(models.source)}</h1>", elem_id="title")
        if models.run is None:
            add_studio(models, workspace, defaults, seed)
        else:
            with gr.Tabs(selected="watch" if models.run.is_live() else "draw"):
                with gr.Tab("Draw", id="draw"):
                    if models.is_ready():
                        add_studio_of_run(models, workspace, defaults, seed)
                    else:
                        add_later_studio(page, models, workspace, defaults, seed)
                with gr.Tab("Watch", id="watch"):
                    watch = Watch(models.run)
            triggers = [page.load, gr.Timer(REFRESH_SECONDS).tick]
            gr.on(triggers, watch.refresh, watch.inputs, watch.outputs, show_progress="hidden")
    page.queue(max_size=limits.MOST_WAITING)
    # Gradio looks for work a thousand times a second, which slows both the drawing and a run beside it.
    page._queue.sleep_when_free = IDLE_SECONDS
    return page
