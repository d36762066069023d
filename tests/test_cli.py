import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import mmdit, tiny_pipeline
from PIL import Image

from mmdit_diffusers.cli.dispatch import COMMANDS, parse


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    tiny_pipeline().save_pretrained(folder)
    return folder


def test_help_imports_nothing_heavy():
    script = (
        "import sys; sys.modules['torch'] = sys.modules['numpy'] = None; from mmdit_diffusers.cli import main; main()"
    )
    for arguments in ([], *([command] for command in COMMANDS)):
        assert "usage: mmdit" in subprocess.check_output(
            [sys.executable, "-c", script, *arguments, "--help"], text=True
        )


def test_names_that_the_console_cannot_show_are_escaped(tmp_path):
    (tmp_path / "猫").mkdir()
    Image.new("L", (4, 4)).save(tmp_path / "猫" / "a.png")
    command = [sys.executable, "-c", "from mmdit_diffusers.cli import main; main()", "inspect", tmp_path]
    assert b"\\u732b" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_a_config_file_means_what_the_same_flags_mean(tmp_path):
    text = "\ufefflearning_rate: 1e-3\r\nmixed_precision: no\r\nresolution: [8, 12]\r\n"
    text += "random-flip: true\r\nseed: 1\r\nvae:\r\n"
    (tmp_path / "run.yaml").write_text(text)
    flags = parse("train", ["--seed", "2", "--config", str(tmp_path / "run.yaml")])
    assert (flags.optimization.learning_rate, flags.device.mixed_precision, flags.data.resolution) == (
        1e-3,
        "no",
        [8, 12],
    )
    assert (flags.optimization.random_flip, flags.optimization.seed, flags.model.vae) == (True, 2, None)
    (tmp_path / "run.yaml").write_text("learning_rat: 1")
    with pytest.raises(SystemExit, match="`learning_rat` is not a flag"):
        mmdit("train", config=tmp_path / "run.yaml")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_train_minutes": 0}, "--max_train_minutes must be above 0"),
        ({"learning_rate": "nan"}, "--learning_rate must be"),
        ({"resolution": [1, 2, 3]}, "--resolution takes"),
        ({"resolution": 10**6}, "at most 4096"),
        ({"rank": 4}, "--rank needs --pretrained"),
        ({"push_to_hub": True}, "needs --hub_model_id"),
        ({"distill_from": "a", "preset": "tiny"}, "--preset cannot be combined"),
        ({"train_data_dir": "absent"}, "absent does not exist"),
        ({"text_encoder": "a/b"}, "needs captions"),
        ({"upsample_from": 28}, "less than the images' height"),
        ({"vae": "me/absent"}, "--vae me/absent"),
        ({"background": "plaid"}, "--background"),
        ({"report_to": "wandb"}, "not installed"),
    ],
)
def test_bad_training_flags_name_the_cause(flags, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        mmdit("train", output_dir=tmp_path, **flags)


def test_a_missing_extra_is_named(captioned, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match=r'pip install "\.\[text\]"'):
        mmdit("train", output_dir=tmp_path, train_data_dir=captioned)


def test_the_default_grid_has_a_row_for_each_class(pipeline, tmp_path):
    mmdit("sample", pipeline, output=tmp_path / "new" / "grid.png", animation=tmp_path / "steps.gif")
    assert Image.open(tmp_path / "new" / "grid.png").size == (8 * 58 + 2, 3 * 58 + 2)
    assert Image.open(tmp_path / "steps.gif").n_frames == 4


def test_new_numbers_get_new_noise_and_names_win_over_ids(pipeline, tmp_path):
    for _ in range(2):
        mmdit("sample", pipeline, output=tmp_path / "twice", class_labels="7", num_images=2, mixed_precision="no")
    mmdit("sample", pipeline, output=tmp_path / "once", class_labels="2", num_images=4, mixed_precision="no")
    twice, once = (
        np.stack([Image.open(path) for path in sorted((tmp_path / name).iterdir())]).astype(int)
        for name in ("twice", "once")
    )
    assert len(np.unique(twice, axis=0)) == 4 and np.abs(twice - once).max() <= 1


def test_inpainting_from_the_command_line(pipeline, shapes, tmp_path):
    mask, source = np.zeros((8, 8), np.uint8), shapes / "left" / "0.png"
    mask[4:] = 255
    Image.fromarray(mask).save(tmp_path / "mask.png")
    mmdit(
        "sample",
        pipeline,
        image=source,
        mask_image=tmp_path / "mask.png",
        class_labels="cat",
        num_images=1,
        output=tmp_path / "out.png",
    )
    same = np.array(Image.open(tmp_path / "out.png")) == np.array(Image.open(source))
    assert same[:4].all() and same[4:].mean() < 0.2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"class_labels": "bird"}, "Unknown class 'bird'"),
        ({"prompt": "a"}, "no prompt"),
        ({"output": "a.xyz"}, "no image format"),
        ({"image": "absent.png"}, "absent.png"),
    ],
)
def test_bad_sampling_flags_name_the_cause(flags, message, pipeline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        mmdit("sample", pipeline, **flags)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("source", ["runs/absent", "/absent/deep/folder", "."])
def test_a_pipeline_that_is_not_there(source):
    with pytest.raises(SystemExit, match=r"neither a folder|holds no pipeline"):
        mmdit("sample", source)
