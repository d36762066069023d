"""`mmdit demo`: serve a page on which to draw with a pipeline, and to watch a run."""

import os
import signal
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from ..demo.models import Models
from ..demo.results import Workspace
from ..demo.runs import WatchedRun
from ..drawing.plans import Settings
from ..errors import require
from .dispatch import lasting_imports
from .flags import DemoFlags
from .loading import open_sampler

THREADS_BESIDE_A_RUN = 0.25  # the share of the CPU that drawing takes while the run trains


def beside_a_run(flags: DemoFlags) -> DemoFlags:
    """A live run has planned with all of the GPU's memory, and its budget may be one of time."""
    watched = WatchedRun.at(flags.pipeline)
    if flags.device or not watched or not watched.is_live():
        return flags
    torch.set_num_threads(max(1, int(THREADS_BESIDE_A_RUN * torch.get_num_threads())))
    print("The run is live, so the page draws on part of the CPU. Give --device to choose for yourself.")
    return replace(flags, device="cpu")


def set_environment(folder: Path, host: str) -> None:
    """Gradio takes these from nowhere else."""
    os.environ["GRADIO_TEMP_DIR"] = str(folder)  # by default, it serves what every Gradio app on the machine has made
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    # It calls itself as it starts, and a proxy must not get that call.
    unproxied = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = ",".join(filter(None, [unproxied, "localhost", host]))


def serve(flags: DemoFlags, folder: Path) -> None:
    set_environment(folder, flags.host)
    with lasting_imports():
        require("gradio", "demo")
    from ..demo.guard import LOOPBACK_NAMES
    from ..demo.page import build_page
    from ..demo.server import launch

    models = Models(flags.pipeline, lambda source: open_sampler(replace(flags, pipeline=source)))
    defaults = Settings(flags.num_inference_steps, flags.guidance_scale, lora_scale=flags.lora_scale)
    page = build_page(models, Workspace(folder), defaults, flags.seed)
    address = launch(page, folder, flags.host, flags.port)
    if flags.host not in LOOPBACK_NAMES:
        print(f"Anyone who can reach {flags.host} can use the page, with no login.")
    print(f"Open {address} in a browser. Ctrl+C ends the server.", flush=True)
    page.block_thread()


def run(flags: DemoFlags) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the results are deleted then too
    with tempfile.TemporaryDirectory(prefix="mmdit-demo-", ignore_cleanup_errors=True) as folder:
        serve(beside_a_run(flags), Path(folder).resolve())
