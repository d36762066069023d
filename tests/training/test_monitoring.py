"""What a run tells other programs while it trains."""

import io
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import train
from PIL import Image

from mmdit_diffusers.engine import monitor
from mmdit_diffusers.engine.status import STATUS, Status
from mmdit_diffusers.objectives.denoising import Denoising


def test_a_run_can_be_followed_before_its_first_checkpoint_and_to_its_end(shapes, tmp_path, monkeypatch, capsys):
    run, seen, losses = tmp_path / "my run", [], Denoising.losses
    monkeypatch.setattr(monitor, "STATUS_SECONDS", 0)
    monkeypatch.setattr(Denoising, "losses", lambda *args: seen.append(Status.read(run)) or losses(*args))
    assert Status.read(run) is None
    train(run, shapes, 12, previews=True, report_to="tensorboard")
    assert [(status.state, status.step) for status in seen] == [("running", step) for step in range(12)]
    assert seen[0].seconds_left is None and seen[6].share == 0.5 and seen[6].seconds_left > 0
    last = Status.read(run)
    assert (last.state, last.step, last.share, last.seconds_left, last.copies) == ("finished", 12, 1, 0, 0)
    assert [step for step, _ in last.losses] == [10, 12] and last.images_per_second > 0
    assert f"Watch it: mmdit demo {shlex.quote(str(run))}\n" in capsys.readouterr().out

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    [event] = EventAccumulator(str(run / "logs")).Reload().Images("samples")
    logged, saved = Image.open(io.BytesIO(event.encoded_image_string)), Image.open(run / "previews" / "step-12.png")
    assert event.step == 12 and np.array_equal(logged, saved.convert("RGB"))


def test_a_run_that_fails_says_that_it_stopped(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(Denoising, "losses", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, shapes)
    assert Status.read(tmp_path).state == "stopped"


def test_a_status_that_cannot_be_written_or_read_is_no_failure(tmp_path):
    (tmp_path / STATUS).mkdir()
    Status("running", 0, 0, 0, None, 0, [], None, 0).write(tmp_path)
    assert Status.read(tmp_path) is None and list(tmp_path.iterdir()) == [tmp_path / STATUS]


def test_reading_a_status_imports_no_torch():
    script = "import sys, mmdit_diffusers.engine.status; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2]).returncode == 0
