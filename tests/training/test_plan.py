"""What is chosen for a run, on machines that exist."""

import json
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mmdit_diffusers import MMDiTTransformer2DModel
from mmdit_diffusers.config.training import TrainConfig
from mmdit_diffusers.data.cache import Dataset
from mmdit_diffusers.hardware import Machine
from mmdit_diffusers.inputs import Inputs
from mmdit_diffusers.recipe.defaults import choose_recipe
from mmdit_diffusers.recipe.schema import Recipe
from mmdit_diffusers.recipe.sizing import Planner

# The first number of the compute capability, multiprocessors, and gigabytes.
CARDS = {
    "T4": (7, 40, 15),
    "RTX 4090": (8, 128, 24),
    "RTX 5090": (12, 170, 32),
    "H100": (9, 132, 80),
    "future": (15, 256, 192),
}
DATA = {"300 photos": (300, 64, 64, 3), "CIFAR-10": (50_000, 32, 32, 3), "a million": (10**6, 64, 64, 3)}
MACHINES = [*CARDS, "8 x H100", "Mac"]


def machine(name):
    count, _, card = name.rpartition(" x ")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=16e9))
        if card == "Mac":
            return Machine.of(torch.device("mps"), 1, "no")
        if card == "CPU":
            patch.setattr(torch, "get_num_threads", lambda: 2)
            return Machine.of(torch.device("cpu"), 1, "bf16")
        major, multiprocessors, gigabytes = CARDS[card]
        properties = SimpleNamespace(major=major, multi_processor_count=multiprocessors, total_memory=gigabytes * 1e9)
        patch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        return Machine.of(torch.device("cuda"), int(count or 1), "bf16" if major >= 8 else "fp16")


def planner(name="CPU", shape=DATA["CIFAR-10"], **flags):
    data = Dataset(None, "", list(shape), ["a", "b"], None, [], "")
    data.conditions = np.arange(len(data.class_names))
    data.thumbnails = np.zeros((1, 8, 8, shape[3]), np.uint8)
    return Planner(TrainConfig.from_flags(flags), Inputs(data), machine(name))


def recipe(*args, **flags):
    chosen = planner(*args, **flags)
    return choose_recipe(chosen.config, chosen.inputs, chosen.machine)


def parameters(recipe):
    with torch.device("meta"):
        return MMDiTTransformer2DModel(**recipe.model).num_parameters()


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("name", MACHINES)
def test_every_plan_can_be_carried_out(name, data):
    plan, chosen, count = planner(name, DATA[data]).plan(), recipe(name, DATA[data]), machine(name).devices
    assert plan.step_seconds > 2e-3, "no step is shorter than the launches of its kernels"
    assert 1000 < plan.steps < 300_000
    assert 32 <= plan.batch_size / count <= 256 and plan.batch_size % count == 0
    assert 24 * parameters(chosen) < machine(name).memory / 4, "the training state leaves room for activations"
    assert parameters(chosen) < torch.Size(DATA[data]).numel()
    assert 3e-4 < chosen.schedule.learning_rate < 2e-2
    assert 0.005 < chosen.schedule.warmup_steps / plan.steps < 0.03


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("minutes", [1, 10, 600])
def test_eight_cards_never_get_less_done_than_one(card, data, minutes):
    one, eight = (planner(name, DATA[data], max_train_minutes=minutes) for name in (card, f"8 x {card}"))
    size = one.plan().size
    assert eight.batch_size(size) == 8 * one.batch_size(size), "each card keeps a full batch"
    assert eight.plan().size.parameters >= size.parameters
    gain = eight.samples_seen(size, eight.batch_size(size)) / one.samples_seen(size, one.batch_size(size))
    assert 4 < gain <= 8, "even over PCIe"
    assert eight.step_seconds(size, eight.batch_size(size)) > one.plan().step_seconds, (
        "exchanging gradients is not free"
    )


def test_newer_cards_are_not_taken_for_old_ones():
    rates = [machine(name).flops for name in ("Mac", "T4", "RTX 4090", "RTX 5090", "H100", "future")]
    assert rates == sorted(rates)


def test_the_model_grows_with_the_budget_and_the_device_but_not_past_the_data():
    recipes = [recipe(max_train_minutes=1), recipe(max_train_minutes=10), recipe("H100")]
    assert parameters(recipes[0]) < parameters(recipes[1]) < parameters(recipes[2])
    rates = [each.schedule.learning_rate for each in recipes]
    assert rates[0] > rates[1] > rates[2]
    assert parameters(recipe("H100", (100, 32, 32, 3))) < 1e6


@pytest.mark.parametrize(("preset", "count"), [("tiny", 0.85e6), ("base", 63e6), ("xl", 520e6), ("xxl", 1e9)])
def test_preset_sizes(preset, count):
    assert parameters(recipe(preset=preset)) == pytest.approx(count, rel=0.06)


def test_patch_and_shift_follow_the_resolution():
    recipes = [recipe("CPU", (1000, side, side, 3), preset="tiny") for side in (16, 32, 128)]
    assert [(each.model["patch_size"], each.sampling.shift) for each in recipes] == [(2, 1), (4, 1), (16, 2)]
    assert recipe("H100", (1000, 128, 128, 3), preset="small").sampling.shift == 4


@pytest.mark.parametrize(
    ("channels", "flags", "logit_std", "is_balanced"),
    [
        (3, {}, 0.75, True),
        (3, {"preset": "small"}, 1, True),
        (1, {}, 1, False),
        (3, {"upsample_from": 8}, 1, False),
        (3, {"objective": "ddpm"}, 1, False),
    ],
)
def test_rich_pictures_get_balanced_guidance_and_small_models_the_middle_noise(channels, flags, logit_std, is_balanced):
    chosen = recipe("CPU", (5000, 32, 32, channels), **flags)
    assert (chosen.denoising.logit_std, chosen.sampling.balanced_guidance) == (logit_std, is_balanced)


def test_a_cpu_takes_fewer_large_images_at_a_step():
    sizes = [planner("CPU", (1000, side, side, 3)).plan().batch_size for side in (8, 32, 64, 128, 256)]
    assert sizes == [64, 64, 32, 16, 16]


def test_the_batch_shrinks_to_the_memory_unless_it_is_given():
    assert planner("T4", preset="large").plan().batch_size == 32
    assert planner("T4", preset="large", train_batch_size=100).plan().batch_size == 100
    assert planner("T4", preset="tiny").plan().batch_size == 256


@pytest.mark.parametrize("flags", [{}, {"preset": "dit"}, {"objective": "vae"}, {"validation_steps": 5}])
def test_a_recipe_survives_json(flags):
    chosen = recipe(**flags)
    assert Recipe.from_dict(json.loads(json.dumps(asdict(chosen)))) == chosen
