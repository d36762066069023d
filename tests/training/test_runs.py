import json
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
from diffusers import AutoencoderKL
from helpers import (
    assert_same_state,
    draw,
    final_state,
    left_minus_right,
    mmdit,
    snapshot,
    train,
    write_shapes,
    write_text_encoder,
)
from PIL import Image
from safetensors.torch import load_file

from mmdit_diffusers import MMDiTPipeline, api
from mmdit_diffusers.cli import launcher as launching
from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data.encoded import to_unit
from mmdit_diffusers.data.load import load
from mmdit_diffusers.data.source import BatchSource
from mmdit_diffusers.engine import loop
from mmdit_diffusers.objectives.denoising import Denoising
from mmdit_diffusers.pipeline_mmdit import encode_images, read_images


def state(folder):
    return json.loads((folder / "state.json").read_text())


def assert_sides(left, right):
    assert left_minus_right(left).min() > 0.5 and left_minus_right(right).max() < -0.5  # the data has 0.7


def test_a_short_run_learns_its_classes(trained):
    assert_sides(*draw(MMDiTPipeline.from_pretrained(trained), num_images_per_prompt=8).chunk(2))
    assert Image.open(trained / "samples.png").width > Image.open(trained / "samples.png").height
    assert Image.open(trained / "loss.png").size == (600, 320)
    assert json.loads((trained / "run.json").read_text())["recipe"]["batching"]["batch_size"] == 16


def test_ddpm_learns_in_bf16(shapes, tmp_path):
    train(tmp_path, shapes, 120, objective="ddpm", train_batch_size=8, patch_size=4, mixed_precision="bf16")
    assert {value.dtype for value in final_state(tmp_path).values()} == {torch.float32}
    assert_sides(*draw(MMDiTPipeline.from_pretrained(tmp_path), num_images_per_prompt=4).chunk(2))


@pytest.mark.parametrize("family", ["t5", "clip"])
def test_text_is_learnt_and_the_saved_folder_is_complete(family, captioned, tmp_path):
    encoder = write_text_encoder(tmp_path / "encoder", family)
    train(tmp_path / "run", captioned, 150, text_encoder=encoder, train_batch_size=16, previews=True)
    shutil.rmtree(encoder)
    assert_sides(*draw(MMDiTPipeline.from_pretrained(tmp_path / "run"), ["bright left", "bright right side"]).chunk(2))


def test_cut_captions_are_counted_once(captioned, t5, tmp_path, capsys):
    train(tmp_path, captioned, 1, text_encoder=t5, max_sequence_length=4)
    assert capsys.readouterr().out.count("2 captions were cut to 4 tokens") == 1


def test_an_own_vae_is_scaled_and_carries_a_latent_model(shapes, tmp_path):
    train(tmp_path / "vae", shapes, 60, objective="vae", previews=True)
    images = to_unit(load(shapes, DataConfig()).images) * 2 - 1
    latents = encode_images(AutoencoderKL.from_pretrained(tmp_path / "vae"), images)
    assert (latents.mean().item(), latents.std().item()) == pytest.approx((0, 1), abs=1e-3)
    assert not (tmp_path / "vae" / "samples.png").exists()  # they would be training images
    train(tmp_path / "run", shapes, 120, vae=tmp_path / "vae", train_batch_size=16)
    assert_sides(*draw(MMDiTPipeline.from_pretrained(tmp_path / "run"), num_images_per_prompt=4).chunk(2))


def test_a_cascade(shapes, trained, tmp_path):
    train(tmp_path / "up", shapes, 40, resolution=16, upsample_from=8, previews=True)
    mmdit("sample", trained, upsampler=tmp_path / "up", output=tmp_path / "out", num_images=1)

    images = read_images([Image.open(path) for path in sorted((tmp_path / "out").glob("*.png"))], 3)
    assert images.shape == (2, 3, 16, 16)
    assert_sides(*images.chunk(2))
    with pytest.raises(ValueError, match="small pictures"):
        MMDiTPipeline.from_pretrained(tmp_path / "up")()


def test_a_distilled_model_samples_in_one_call(shapes, trained, tmp_path):
    pipe, calls = MMDiTPipeline.from_pretrained(train(tmp_path, shapes, 40, distill_from=trained)), []
    pipe.transformer.register_forward_pre_hook(lambda _, args: calls.append(len(args[0])))
    assert_sides(*draw(pipe, num_inference_steps=1).chunk(2))
    assert calls == [2]
    with pytest.raises(ValueError, match="built into"):
        pipe(guidance_scale=2)


def test_a_distilled_text_model_follows_its_prompts_in_one_call(captioned, t5, tmp_path):
    teacher = train(tmp_path / "teacher", captioned, 150, text_encoder=t5, train_batch_size=16)
    pipe = MMDiTPipeline.from_pretrained(train(tmp_path / "student", captioned, 40, distill_from=teacher))
    assert_sides(*draw(pipe, ["bright left", "bright right side"], num_inference_steps=1).chunk(2))


@pytest.mark.parametrize("preset", ["tutorial", "dit"])
def test_the_articles_presets(preset, shapes, tmp_path):
    pipe = MMDiTPipeline.from_pretrained(train(tmp_path, shapes, 1, preset=preset))
    recipe, config = json.loads((tmp_path / "run.json").read_text())["recipe"], pipe.transformer.config
    assert recipe["schedule"]["learning_rate"] == 1e-4 and pipe.config.num_inference_steps == 100
    assert recipe["optimization"]["muon"] is None and recipe["denoising"]["logit_mean"] is None
    assert (config.num_layers, config.num_query_tokens, config.dual_stream) == (8, 8, preset == "tutorial")


def test_unconditional_non_square_and_by_epochs(shapes, tmp_path):
    train(tmp_path, shapes / "left", None, resolution=[6, 10], num_train_epochs=2, previews=True)
    assert (tmp_path / "checkpoint-10").exists()
    assert draw(MMDiTPipeline.from_pretrained(tmp_path), num_images_per_prompt=3).shape == (3, 3, 6, 10)


def test_a_time_budget_ends_the_run_anneals_the_rate_and_can_be_extended(shapes, tmp_path, monkeypatch, capsys):
    """On a clock that each step moves by a second, so that the machine's speed plays no part."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def time(self):
            return 10  # what starting took

    clock, loss = Clock(), Denoising.losses
    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(api, "time", clock)
    monkeypatch.setattr("mmdit_diffusers.cli.train.started_at", lambda _: 0)
    monkeypatch.setattr(Denoising, "losses", lambda *args: setattr(clock, "now", clock.now + 1) or loss(*args))
    train(tmp_path, shapes, None, max_train_minutes=1, report_to="tensorboard")
    assert 45 <= clock.now <= 47
    rates = [event.value for event in EventAccumulator(str(tmp_path / "logs")).Reload().Scalars("learning_rate")]
    assert rates[-1] < max(rates) / 8
    train(tmp_path, shapes, None, max_train_minutes=1)
    assert "already finished" in capsys.readouterr().out
    train(tmp_path, shapes, None, max_train_minutes=2)
    assert 95 <= clock.now <= 97


def test_the_budget_counts_starting_but_not_a_shells_earlier_life(monkeypatch):
    busy = "import time\nwhile time.process_time() < 0.2: pass\nprint(flush=True)\ninput()"
    with subprocess.Popen([sys.executable, "-c", busy], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        launcher = psutil.Process(process.pid)
        assert launching.started_at(launcher) == launcher.create_time()
        monkeypatch.setattr(launcher, "create_time", lambda: 0.0)  # a shell that began in 1970
        assert launching.started_at(launcher) > psutil.Process().create_time() - 86_400
        process.communicate(b"\n")


def test_previews_validation_and_checkpoints_do_not_change_the_weights(shapes, tmp_path):
    shutil.copytree(shapes, tmp_path / "data" / "train")
    write_shapes(tmp_path / "data" / "test", count=3)
    train(tmp_path / "plain", tmp_path / "data")
    train(tmp_path / "busy", tmp_path / "data", previews=True, checkpointing_steps=2, validation_steps=3)
    assert_same_state(tmp_path / "plain", tmp_path / "busy")
    assert sorted(path.name for path in (tmp_path / "busy").glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-6"]
    entries = state(tmp_path / "busy" / "checkpoint-6")["progress"]["validation"]
    assert [sorted(entry) for entry in entries] == [["frechet_pixels-16_6_samples", "held_out_loss", "step"]] * 2


def test_validation_holds_samples_out_and_improves(shapes, tmp_path, monkeypatch):
    seen, rows = {"training": set(), "validation": set()}, BatchSource.rows

    def noted_rows(source, step):
        chosen = rows(source, step)
        seen["training" if torch.is_grad_enabled() else "validation"].update(chosen.tolist())
        return chosen

    monkeypatch.setattr(BatchSource, "rows", noted_rows)
    train(tmp_path, shapes, 60, validation_steps=15)
    assert len(seen["validation"]) == 2 and seen["training"] == set(range(40)) - seen["validation"]
    first, *_, last = state(tmp_path / "checkpoint-60")["progress"]["validation"]
    assert last["held_out_loss"] < first["held_out_loss"] / 2


def test_accumulation_matches_one_large_batch(shapes, tmp_path):
    train(tmp_path / "whole", shapes, train_batch_size=8)
    train(tmp_path / "parts", shapes, train_batch_size=2, gradient_accumulation_steps=4, gradient_checkpointing=True)
    assert_same_state(tmp_path / "whole", tmp_path / "parts", 1e-4)


def test_resuming_inside_the_second_epoch_is_exact(kind, shapes, tmp_path):
    flags = kind | {"checkpointing_steps": 7, "train_batch_size": 8}
    train(tmp_path / "whole", shapes, 9, **flags)
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(tmp_path / "resumed" / "checkpoint-9")
    train(tmp_path / "resumed", shapes, 9, **flags)
    train(tmp_path / "elsewhere", shapes, 9, resume_from_checkpoint=tmp_path / "whole" / "checkpoint-7", **flags)
    assert_same_state(tmp_path / "whole", tmp_path / "resumed")
    assert_same_state(tmp_path / "whole", tmp_path / "elsewhere")
    assert not [path for path in (tmp_path / "whole").rglob("*") if path.suffix in (".pt", ".pkl", ".bin")]
    kind = AutoencoderKL if kind.get("objective") == "vae" else MMDiTPipeline
    assert isinstance(kind.from_pretrained(tmp_path / "whole" / "checkpoint-7"), kind)


def test_resuming_is_exact_in_bf16_too(shapes, tmp_path):
    flags = {"mixed_precision": "bf16", "patch_size": 8, "checkpointing_steps": 2}
    whole = train(tmp_path / "whole", shapes, 4, **flags)
    resumed = train(tmp_path / "resumed", shapes, 4, **flags, resume_from_checkpoint=whole / "checkpoint-2")
    assert_same_state(whole, resumed)


def test_a_finished_run_says_so_and_a_longer_budget_extends_it(shapes, tmp_path, capsys):
    before = snapshot(train(tmp_path / "run", shapes))
    train(tmp_path / "run", shutil.copytree(shapes, tmp_path / "moved"))
    assert "already finished" in capsys.readouterr().out and snapshot(tmp_path / "run") == before
    train(tmp_path / "run", shapes, 8)
    assert "at step 6" in capsys.readouterr().out
    name = "transformer/diffusion_pytorch_model.safetensors"
    assert (tmp_path / "run" / name).read_bytes() == (tmp_path / "run" / "checkpoint-8" / name).read_bytes()
    averages = {key[8:]: value for key, value in final_state(tmp_path / "run").items() if key.startswith("average/")}
    torch.testing.assert_close(load_file(tmp_path / "run" / name), averages, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"seed": 1}, "--seed: 0 then, 1 now"),
        ({"learning_rate": 0.1}, "--learning_rate: not set then, 0.1 now"),
        ({"resolution": 4}, "resolution"),
        ({"channels": 1}, "channels"),
        ({"train_batch_size": 5}, "global batch of 16"),
    ],
)
def test_other_settings_are_refused_and_nothing_changes(flags, message, shapes, trained):
    before = snapshot(trained)
    with pytest.raises(SystemExit, match=message):
        train(trained, shapes, 500, **{"train_batch_size": 16} | flags)
    assert snapshot(trained) == before


def test_other_data_and_other_folders_are_refused(shapes, trained, tmp_path):
    other = shutil.copytree(shapes, tmp_path / "data")
    shutil.copy(other / "left" / "1.png", other / "left" / "0.png")
    with pytest.raises(SystemExit, match=r"data \(content\)"):
        train(trained, other, 500, train_batch_size=16)
    with pytest.raises(SystemExit, match=r"holds other things \(data\)"):
        train(tmp_path, shapes)
    with pytest.raises(SystemExit, match="inside the data folder"):
        train(other / "run", other)
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


@pytest.mark.parametrize(
    "file", ["training_state.safetensors", "state.json", "transformer/diffusion_pytorch_model.safetensors"]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(file, shapes, tmp_path, capsys):
    expected = final_state(train(tmp_path, shapes, checkpointing_steps=3))
    path = tmp_path / "checkpoint-6" / file
    path.write_bytes(path.read_bytes()[:-9] + b"123456789")
    train(tmp_path, shapes, checkpointing_steps=3)
    assert "checkpoint-6 is damaged" in capsys.readouterr().out and (tmp_path / "set-aside-checkpoint-6").exists()
    torch.testing.assert_close(final_state(tmp_path), expected, atol=0, rtol=0)


def test_without_a_whole_checkpoint_or_with_a_newer_one_nothing_is_overwritten(shapes, tmp_path):
    path = train(tmp_path, shapes) / "checkpoint-6" / "state.json"
    for content, message in [('{"format_version": 99}', "newer"), ("{", "no whole checkpoint")]:
        path.write_text(content)
        before = snapshot(tmp_path)
        with pytest.raises(SystemExit, match=message):
            train(tmp_path, shapes, 9)
        assert snapshot(tmp_path) == before


def poison(monkeypatch, steps):
    """Spoil the data of these steps, counted from 1."""
    decode = BatchSource.decode

    def spoilt(source, step, stored):
        batch, draws = decode(source, step, stored)
        return batch | {"data": batch["data"] * (float("nan") if step + 1 in steps else 1)}, draws

    monkeypatch.setattr(BatchSource, "decode", spoilt)


def test_one_non_finite_step_is_skipped_and_reported(shapes, tmp_path, monkeypatch, capsys):
    poison(monkeypatch, [3])
    assert all(value.isfinite().all() for value in final_state(train(tmp_path, shapes)).values())
    assert "Skipped 1 steps" in capsys.readouterr().err
    assert state(tmp_path / "checkpoint-6")["progress"]["skipped_steps"] == 1


@pytest.mark.parametrize("steps", [100, 20])
def test_repeated_ones_stop_the_run_with_the_last_good_checkpoint(steps, shapes, tmp_path, monkeypatch):
    poison(monkeypatch, range(6, 1000))
    with pytest.raises(SystemExit, match="not finite"):
        train(tmp_path, shapes, steps, checkpointing_steps=5)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-5"]
    assert draw(MMDiTPipeline.from_pretrained(tmp_path)).isfinite().all()


def test_running_out_of_memory_is_one_message_and_the_run_can_start_again(shapes, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="Out of memory"):
        patch.setattr(Denoising, "losses", lambda *_: torch.empty(2**58, dtype=torch.uint8))
        train(tmp_path, shapes, train_batch_size=64)
    assert (train(tmp_path, shapes) / "checkpoint-6").exists()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("ACCELERATE_USE_PARALLELISM_CONFIG", "true", "parallelism config"),
        ("ACCELERATE_USE_DEEPSPEED", "true", "DeepSpeed"),
        ("ACCELERATE_MIXED_PRECISION", "fp8", "bf16 or fp16"),
        ("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "2", "after the script's name"),
    ],
)
def test_unsupported_launcher_settings_are_refused_at_the_start(
    variable, value, message, shapes, tmp_path, monkeypatch
):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SystemExit, match=message):
        train(tmp_path, shapes)
    assert not any(tmp_path.iterdir())
