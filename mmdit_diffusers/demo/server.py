"""Serving the page. Each of Gradio's choices that reaches past this machine is made here, whatever the environment."""

from pathlib import Path

import gradio as gr
from starlette.middleware import Middleware

from ..errors import UserError
from . import limits
from .guard import LOOPBACK_NAMES, Guard

SYSTEM_FONTS = [gr.themes.Font(name) for name in ("ui-sans-serif", "system-ui", "sans-serif")]
SYSTEM_MONOSPACE = [gr.themes.Font(name) for name in ("ui-monospace", "Consolas", "monospace")]


def launch(page: gr.Blocks, folder: Path, host: str, port: int | None) -> str:
    """Serve in a thread, and give the address. `folder` must be $GRADIO_TEMP_DIR, which Gradio always serves."""
    guard = Middleware(Guard, folder=folder, local_only=host in LOOPBACK_NAMES)
    try:
        _, address, _ = page.launch(
            server_name=f"[{host}]" if ":" in host else host,
            server_port=port,
            share=False,
            ssr_mode=False,
            mcp_server=False,
            pwa=False,
            num_workers=0,  # further servers, which would have no guard
            run_history=False,
            enable_monitoring=False,
            footer_links=[],
            allowed_paths=[str(folder)],
            max_file_size=f"{limits.MOST_UPLOAD_MEGABYTES}mb",
            app_kwargs={"middleware": [guard]},
            theme=gr.themes.Default(primary_hue="indigo", font=SYSTEM_FONTS, font_mono=SYSTEM_MONOSPACE),
            css_paths=Path(__file__).with_name("page.css"),
            inline=False,
            quiet=True,
            prevent_thread_lock=True,
        )
    except OSError as error:
        where = f"port {port}" if port else "any usual port"
        raise UserError(f"Cannot listen on {where} of {host}; choose another --port, or check --host.") from error
    return address
