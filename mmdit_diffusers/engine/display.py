"""Where the progress bar and the latest preview go: a terminal, or a notebook's cell."""

import contextlib
import html
import sys
import time
from typing import Protocol

from PIL import Image
from tqdm import tqdm

REFRESH_SECONDS = 0.2
LOG_FILE_SECONDS = 15


class Display(Protocol):
    def show_progress(self, share: float, text: str) -> None: ...

    def show_preview(self, picture: Image.Image) -> None: ...

    def note(self, message: str) -> None: ...

    def close(self) -> None: ...


class TerminalDisplay:
    """A broken pipe means that the launcher which was reading is gone. The run must still save."""

    def __init__(self, visible: bool) -> None:
        self.visible = visible
        self.bar = tqdm(
            total=1.0,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            disable=not visible,
            file=sys.stdout,  # `accelerate launch` relays stderr through a pipe, late and never as a terminal
            mininterval=REFRESH_SECONDS if sys.stdout.isatty() else LOG_FILE_SECONDS,
            miniters=0,
        )

    def show_progress(self, share: float, text: str) -> None:
        self.bar.set_description_str(text, refresh=False)
        with contextlib.suppress(BrokenPipeError):
            self.bar.update(share - self.bar.n)

    def show_preview(self, picture: Image.Image) -> None:
        """A terminal shows none; the run's last lines name the file."""

    def note(self, message: str) -> None:
        if self.visible:
            with contextlib.suppress(BrokenPipeError):
                tqdm.write(message, sys.stderr)

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self.bar.close()


class NotebookDisplay:
    """Two outputs that are replaced in place. They need no widgets, so every front end shows them."""

    def __init__(self) -> None:
        from IPython.display import display

        self.bar = display({"text/plain": "Starting"}, raw=True, display_id=True)
        self.preview = display({"text/plain": ""}, raw=True, display_id=True)
        self.latest = (0.0, "Starting")
        self.refreshed = 0.0

    def show_progress(self, share: float, text: str) -> None:
        self.latest = (share, text)
        if time.monotonic() - self.refreshed >= REFRESH_SECONDS:
            self.refresh()

    def refresh(self) -> None:
        share, text = self.latest
        markup = f'<progress value="{share:.4f}"></progress> {html.escape(text)}'
        self.bar.update({"text/html": markup, "text/plain": f"{share:.0%} {text}"}, raw=True)
        self.refreshed = time.monotonic()

    def show_preview(self, picture: Image.Image) -> None:
        self.preview.update(picture)

    def note(self, message: str) -> None:
        print(message, file=sys.stderr)

    def close(self) -> None:
        self.refresh()


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def open_display(visible: bool) -> Display:
    if visible and in_notebook():
        return NotebookDisplay()
    return TerminalDisplay(visible)
