import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import mmdit, tiny_pipeline, tiny_vae
from PIL import Image

from mmdit_diffusers.cli.dispatch import COMMANDS, parse
from mmdit_diffusers.config.training import TrainConfig
from mmdit_diffusers.pretrained import load_vae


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
    text += "random-flip: true\r\nseed: 1\r\nvae: null\r\n"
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
    ("text", "message"),
    [
        ("seed: 1\nbackground: #000000", "line 2: `background` has no value.*in quotes"),
        ("train_data_dir:", "`train_data_dir` has no value"),
        ("train_data_dir: ''", "train_data_dir must be a path"),
        ("validation_prompts:\n- flag: France", "`validation_prompts` holds.*in quotes"),
        ("validation_prompts:\n- a cat\n- #1 dog", "`validation_prompts` has no value"),
        ("seed: 1\nseed: 2", "line 2: `seed` is given twice"),
        ("seed: [1, 2]", "`seed` takes one value"),
        ("learning_rate: 0,001", "learning_rate must be a number, not '0,001'"),
        ("- seed", "flag: value"),
    ],
)
def test_a_config_file_that_yaml_would_misread_names_the_key(text, message, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        parse("train", ["--config", str(tmp_path / "run.yaml")])


def test_text_in_a_config_file_stays_text(tmp_path):
    text = "background: '#000000'\nlabel_column: 'null'\nvalidation_prompts: ['flag: France', no, 007, ~/ home]"
    (tmp_path / "run.yaml").write_text(text)
    flags = parse("train", ["--config", str(tmp_path / "run.yaml")])
    assert (flags.data.background, flags.data.label_column) == ("#000000", "null")
    assert flags.output.validation_prompts == ["flag: France", "no", "007", "~/ home"]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "run.yaml").write_text("output_dir: ~/runs")
    assert parse("train", ["--config=~/run.yaml"]).output.output_dir == tmp_path / "runs"
    assert parse("sample", ["a", "--output=~/b.png"]).output == tmp_path / "b.png"
    assert parse("sample", ["a", "--output=~b.png"]).output == Path("~b.png")
    tiny_vae().save_pretrained(tmp_path / "vae")
    assert load_vae("~/vae").config.scaling_factor == 1.5


def test_a_bug_keeps_its_traceback(pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr("mmdit_diffusers.cli.sample.write_grid", lambda *_: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        mmdit("sample", pipeline, output=tmp_path / "grid.png")


@pytest.mark.parametrize("file", ["model_index.json", "transformer/config.json", "scheduler/scheduler_config.json"])
@pytest.mark.parametrize("content", [b"{", b"[]"])
def test_a_damaged_config_gets_a_message(file, content, tmp_path):
    tiny_pipeline().save_pretrained(tmp_path / "damaged")
    (tmp_path / "damaged" / file).write_bytes(content)
    with pytest.raises(SystemExit, match="damaged"):
        mmdit("sample", tmp_path / "damaged", output=tmp_path / "grid.png")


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


@pytest.mark.parametrize(("words", "minutes"), [([], 10), (["--max_train_steps", "5"], None)])
def test_ten_minutes_are_the_budget_only_when_there_is_no_other(words, minutes):
    assert parse("train", words).budget.minutes == minutes


def test_the_command_line_has_the_defaults_of_the_python_function():
    assert parse("train", ["--num_train_epochs", "2"]) == TrainConfig.from_flags({"num_train_epochs": 2})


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
        np.stack([Image.open(path) for path in sorted((tmp_path / name).glob("*.png"))]).astype(int)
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
        ({"mask_image": "absent.png"}, "absent.png"),
        ({"guidance": 1e38}, "from 0 to 100"),
        ({"num_images": 10**7}, "too many for a grid"),
        ({"lora": "not a/repo"}, "no file, folder or Hub repo"),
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
