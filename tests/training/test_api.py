import gc
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import helpers
import nbclient
import nbformat
import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from helpers import ROOT, assert_same_state, draw

from mmdit_diffusers import MMDiTPipeline, train
from mmdit_diffusers.engine.monitor import Monitor

QUICK = {"max_train_steps": 6, "train_batch_size": 4, "previews": False, "mixed_precision": "no"}


def test_it_is_the_command_lines_trainer(shapes, tmp_path):
    (tmp_path / "run.yaml").write_text("seed: 3\nresolution: 6")
    result = train(
        train_data_dir=str(shapes),
        output_dir=str(tmp_path / "api"),
        resolution=4,
        config=tmp_path / "run.yaml",
        **QUICK,
    )
    assert (result.output_dir, result.steps) == (tmp_path / "api", 6)
    assert_same_state(result.output_dir, helpers.train(tmp_path / "command", shapes, resolution=4, seed=3))
    assert torch.equal(draw(result.pipeline), draw(MMDiTPipeline.from_pretrained(tmp_path / "command")))


def test_it_takes_data_in_memory_and_can_be_called_again_with_other_settings(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (10, 8, 8), dtype=np.uint8)
    first = train(data=(images, ["a", "b"] * 5), output_dir=tmp_path / "first", **QUICK)
    before = draw(first.pipeline)
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(images)[:, None] / 255)
    second = train(data=dataset, output_dir=tmp_path / "second", objective="vae", **QUICK | {"mixed_precision": "bf16"})
    longer = train(data=(images, ["a", "b"] * 5), output_dir=tmp_path / "first", **QUICK | {"max_train_steps": 8})
    assert first.pipeline.class_names == ["a", "b"] and isinstance(second.pipeline, AutoencoderKL)
    assert longer.steps == 8 and torch.equal(draw(first.pipeline), before)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"objective": "dpm"}, "--objective must be one of flow, ddpm, vae, not 'dpm'"),
        ({"max_train_step": 5}, "did you mean `max_train_steps`"),
        ({"max_train_steps": 2.5}, "must be a whole number"),
        ({"max_train_steps": True}, "must be a whole number"),
        ({"random_flip": "maybe"}, "must be true or false"),
        ({"seed": None}, "--seed must be a whole number"),
        ({"train_data_dir": ""}, "must be a path"),
        ({"resolution": (8, -1)}, "--resolution must be at least 1"),
        ({"data": np.zeros((4, 8, 8)), "train_data_dir": "photos"}, "only one of"),
    ],
)
def test_bad_settings_are_named(flags, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(output_dir=tmp_path / "run", **flags)
    assert not any(tmp_path.iterdir())


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    collector = gc.isenabled(), gc.get_threshold()
    return handlers, collector, torch.get_num_threads(), torch.get_rng_state().tolist(), dict(os.environ)


def test_it_leaves_the_process_as_it_was(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("mmdit_diffusers.hardware.keep_freed_memory", pytest.fail)
    frozen = []  # a forked decoder may freeze its own objects, and then notes that in its own copy
    monkeypatch.setattr(gc, "freeze", lambda: frozen.append(True))
    before = process_state()
    train(train_data_dir=shapes, output_dir=tmp_path, num_threads=2, **QUICK)
    assert process_state() == before and not frozen


def test_runs_in_two_threads_equal_one_in_the_main_thread(shapes, tmp_path):
    def run(name):
        return train(
            train_data_dir=shapes, output_dir=tmp_path / name, cache_dir=tmp_path / "cache", **QUICK
        ).output_dir

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, ["first", "second"])
    assert_same_state(first, second)
    assert_same_state(first, run("main"))


def test_an_interrupt_saves_and_is_then_raised(shapes, tmp_path, monkeypatch):
    def interrupt(monitor):
        if monitor.progress.step == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Monitor, "advance", interrupt)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(train_data_dir=shapes, output_dir=tmp_path / "run", **QUICK)
    finally:
        signal.signal(signal.SIGINT, before)
    assert (tmp_path / "run" / "checkpoint-3").exists()
    train(train_data_dir=shapes, output_dir=tmp_path / "run", **QUICK)
    monkeypatch.undo()
    assert_same_state(tmp_path / "run", helpers.train(tmp_path / "unbroken", shapes))


def test_the_example_notebook_runs_and_shows_its_progress_in_place(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}")  # noqa: PTH120
    notebook = nbformat.read(ROOT / "examples" / "train.ipynb", as_version=4)
    [training] = [cell for cell in notebook.cells if "max_train_minutes=2" in cell.source]
    training.source = training.source.replace("max_train_minutes=2", "max_train_steps=4, checkpointing_steps=2")
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    bar, preview = (output.data for output in training.outputs if output.output_type == "display_data")
    assert '<progress value="1.0000">' in bar["text/html"] and "step 4" in bar["text/html"]
    assert "image/png" in preview and "image/png" in notebook.cells[-1].outputs[-1].data


def test_a_script_needs_no_main_guard_where_processes_are_spawned(shapes, tmp_path):
    script = "import multiprocessing\nmultiprocessing.set_start_method('spawn', force=True)\n"
    script += "from mmdit_diffusers.config.data import DataConfig\nfrom mmdit_diffusers.data.load import load\n"
    script += f"from pathlib import Path\nprint(len(load(Path({str(shapes)!r}), DataConfig(cache_dir=Path('cache')))))"
    (tmp_path / "script.py").write_text(script)
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True) == "40\n"
