"""Following a published recipe: the architecture, the optimizer, the schedule and the noise levels."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import ROOT, final_state, tiny_model, train

from mmdit_diffusers import MMDiTPipeline, MMDiTTransformer2DModel
from mmdit_diffusers.api import configure
from mmdit_diffusers.architecture import read_architecture
from mmdit_diffusers.data.cache import Dataset
from mmdit_diffusers.engine.budget import Budget, Progress, learning_rate
from mmdit_diffusers.errors import UserError
from mmdit_diffusers.hardware import Machine
from mmdit_diffusers.inputs import Inputs
from mmdit_diffusers.objectives.denoising import Denoising
from mmdit_diffusers.recipe.defaults import choose_recipe


def recipe(architecture=None, **flags):
    data = Dataset(None, "", [10**6, 32, 32, 4], [str(label) for label in range(1000)], None, [], "")
    data.conditions = np.arange(len(data.class_names))
    data.thumbnails = np.zeros((1, 8, 8, 4), np.uint8)
    config = configure({"max_train_steps": 1000} | flags)
    machine = Machine.of(torch.device("cpu"), 1, "no")
    return choose_recipe(config, Inputs(data, architecture=architecture or {}), machine)


@pytest.mark.parametrize("only_its_shape", [False, True])
def test_dit_xl_2_has_the_papers_size(only_its_shape):
    keys = read_architecture(ROOT / "recipes" / "dit-xl-2.json")
    if only_its_shape:
        shape = ("num_layers", "num_attention_heads", "attention_head_dim", "patch_size", "dual_stream")
        keys = {key: keys[key] for key in shape}
    with torch.device("meta"):
        model = MMDiTTransformer2DModel(**recipe(keys).model)
    assert model.num_parameters() == pytest.approx(675e6, rel=0.02)


@pytest.mark.parametrize("path", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_shipped_recipes_are_valid(path):
    config = configure({"config": path})
    assert config.output.output_dir.name == path.stem
    assert config.model.model_config is None or (ROOT / config.model.model_config).is_file()


def test_a_model_config_reaches_the_saved_model_and_guards_the_run(shapes, tmp_path):
    path = tmp_path / "model.yaml"
    path.write_bytes(b"\xef\xbb\xbfnum_layers: 3\r\nconv_channels: 0\r\nnorm_eps: 1e-5\r\npatch_size: 4\r\n")
    folder = train(tmp_path / "run", shapes, 2, model_config=path)
    config = MMDiTPipeline.from_pretrained(folder).transformer.config
    assert (config.num_layers, config.conv_channels, config.norm_eps, config.patch_size) == (3, 0, 1e-5, 4)

    again = train(tmp_path / "again", shapes, 2, model_config=folder / "transformer" / "config.json")
    assert final_state(again).keys() == final_state(folder).keys()
    path.write_text("num_layers: 4")
    with pytest.raises(SystemExit, match="--model_config"):
        train(folder, shapes, 4, model_config=path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_layer": 3}, "did you mean `num_layers`"),
        ({"num_layers": 0}, "num_layers must be above 0"),
        ({"num_layers": 10**9}, "at most"),
        ({"qk_norm": "perhaps"}, "qk_norm must be true or false"),
        ({"mlp_kernel_size": 2}, "must be odd"),
        ({"in_channels": 3}, "the data and flags make it 4"),
        ([3], "key: value"),
    ],
)
def test_a_bad_model_config_is_named(keys, message, tmp_path):
    path = tmp_path / "model.json"
    path.write_text(json.dumps(keys))
    with pytest.raises(UserError, match=message):
        recipe(read_architecture(path))


@pytest.mark.parametrize(
    ("flags", "factors"),
    [
        ({"lr_scheduler": "constant"}, [1, 1, 1]),
        ({"lr_scheduler": "constant_with_warmup", "lr_warmup_steps": 500}, [1 / 500, 251 / 500, 1]),
        ({"lr_scheduler": "linear", "lr_warmup_steps": 0}, [1, 0.75, 0.25]),
        ({"lr_scheduler": "cosine", "lr_warmup_steps": 0}, [1, 0.5 + math.sqrt(2) / 4, 0.5 - math.sqrt(2) / 4]),
    ],
)
def test_schedules(flags, factors):
    schedule = recipe(learning_rate=0.5, **flags).schedule
    rates = [learning_rate(schedule, Budget(1000, None), Progress(step)) for step in (0, 250, 750)]
    assert rates == pytest.approx([0.5 * factor for factor in factors])


def test_the_optimizer_can_be_set():
    usual = recipe()
    chosen = recipe(optimizer="AdamW", weight_decay=0, adam_beta2=0.999)
    assert chosen.optimization.muon is None
    assert chosen.optimization.adamw == replace(usual.optimization.adamw, weight_decay=0, beta2=0.999)
    assert chosen.schedule.learning_rate < usual.schedule.learning_rate / 2
    assert recipe(weight_decay=0.03).optimization.muon.weight_decay == 0.03


def test_an_ema_decay_of_zero_saves_the_last_weights(shapes, tmp_path):
    state = final_state(train(tmp_path, shapes, 40, ema_decay=0, lr_scheduler="constant"))
    torch.testing.assert_close(state["average/output.weight"], state["weights/output.weight"], rtol=0, atol=1e-7)


def test_noise_levels_follow_the_flags():
    evenly = (torch.arange(10_000) + 0.5) / 10_000

    def sigmas(**flags):
        chosen = recipe(**flags).denoising
        return Denoising(tiny_model(), chosen.logit_mean, chosen.logit_std).timesteps(evenly) / 1000

    torch.testing.assert_close(sigmas(weighting_scheme="uniform"), evenly)
    logits = sigmas(logit_mean=-0.5, logit_std=1.5).logit()
    assert (logits.mean().item(), logits.std().item()) == pytest.approx((-0.5, 1.5), abs=0.01)
    with pytest.raises(UserError, match="only to training a flow"):
        recipe(objective="ddpm", logit_mean=0)
