from types import SimpleNamespace

import pytest
import torch

from mmdit_diffusers import MMDiTTransformer2DModel, hardware
from mmdit_diffusers.config.training import TrainFlags
from mmdit_diffusers.data.cache import Dataset
from mmdit_diffusers.training.parts import Parts
from mmdit_diffusers.training.plan import choose_plan


@pytest.fixture
def plan(monkeypatch):
    def choose(shape=(50_000, 32, 32, 3), flops=1e11, memory=16e9, **flags):
        monkeypatch.setattr(hardware, "nominal_flops", lambda *_: flops)
        monkeypatch.setattr(hardware, "total_memory", lambda _: memory)
        data = Dataset(None, "", list(shape), ["a", "b"], None, [], "")
        team = SimpleNamespace(size=1, device=torch.device("cpu"), precision="bf16")
        return choose_plan(Parts(TrainFlags(**flags), data), team)

    return choose


def parameters(plan):
    with torch.device("meta"):
        return MMDiTTransformer2DModel(**plan.model).num_parameters()


def test_the_model_grows_with_the_budget_and_the_device_but_not_past_the_data(plan):
    plans = [plan(max_train_minutes=1), plan(max_train_minutes=10), plan(flops=1e14)]
    assert parameters(plans[0]) < parameters(plans[1]) < parameters(plans[2])
    assert plans[0].learning_rate > plans[1].learning_rate > plans[2].learning_rate
    assert parameters(plan((100, 32, 32, 3), flops=1e14)) < 1e6


@pytest.mark.parametrize(("preset", "count"), [("tiny", 0.9e6), ("base", 63e6), ("xl", 520e6), ("xxl", 1e9)])
def test_preset_sizes(plan, preset, count):
    assert parameters(plan(preset=preset)) == pytest.approx(count, rel=0.06)


def test_patch_and_shift_follow_the_resolution(plan):
    plans = [plan((1000, side, side, 3), preset="tiny") for side in (16, 32, 128)]
    assert [(each.model["patch_size"], each.shift) for each in plans] == [(2, 1), (4, 1), (16, 4)]


def test_the_batch_shrinks_to_the_memory_unless_it_is_given(plan):
    assert plan(preset="large", memory=4e9).batch_size == 8
    assert plan(preset="large", memory=4e9, train_batch_size=100).batch_size == 100
    assert plan(preset="tiny", memory=4e9).batch_size == 64
