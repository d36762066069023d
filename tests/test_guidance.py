"""Steering away from a weaker model, and second-order Euler steps."""

import pytest
import torch
from diffusers import DiffusionPipeline, DPMSolverMultistepScheduler, FlowMatchEulerDiscreteScheduler
from helpers import draw, final_state, randomized, seeded, tiny_model, tiny_pipeline, train

from mmdit_diffusers import MMDiTPipeline
from mmdit_diffusers.data.draws import Draws
from mmdit_diffusers.engine.guide import Guide
from mmdit_diffusers.objectives.distillation import Distillation
from mmdit_diffusers.pipeline_mmdit import Guidance, detail_bands
from mmdit_diffusers.recipe.defaults import GUIDE


def guided_pipeline(**config):
    guide = randomized(tiny_model(**config), seed=1)
    pipe = MMDiTPipeline(tiny_model(**config), FlowMatchEulerDiscreteScheduler(), guide=guide, guidance_scale=2.0)
    pipe.set_progress_bar_config(disable=True)
    return pipe


@pytest.mark.parametrize("class_names", [["cat", "dog"], None])
def test_a_step_steers_away_from_the_guide_without_a_label(class_names):
    pipe, noise = guided_pipeline(class_names=class_names), torch.randn(1, 3, 8, 8, generator=seeded())
    label = {"class_labels": torch.tensor([1])} if class_names else {}
    velocity, weak = pipe.transformer(noise, 1000, **label).sample, pipe.guide(noise, 1000).sample
    call = {"latents": noise, "num_inference_steps": 1, "output_type": "latent", **label}
    torch.testing.assert_close(draw(pipe, **call), noise - (2 * velocity - weak))
    pipe.guide.register_forward_pre_hook(lambda *_: pytest.fail("1 is unguided"))
    torch.testing.assert_close(draw(pipe, **call, guidance_scale=1), noise - velocity)


def test_the_guide_is_given_the_negative_prompt():
    pipe, noise = guided_pipeline(text_dim=4), torch.randn(1, 3, 8, 8, generator=seeded())
    wanted, unwanted = torch.randn(1, 3, 4), torch.randn(1, 2, 4)
    velocity = 2 * pipe.transformer(noise, 1000, None, wanted).sample - pipe.guide(noise, 1000, None, unwanted).sample
    call = {"prompt_embeds": wanted, "negative_prompt_embeds": unwanted, "num_inference_steps": 1}
    torch.testing.assert_close(draw(pipe, **call, latents=noise, output_type="latent"), noise - velocity)


@pytest.mark.parametrize("kind", [MMDiTPipeline, DiffusionPipeline])
def test_the_guide_is_saved_and_goes_with_its_pipeline(kind, tmp_path):
    pipe = guided_pipeline()
    pipe.save_pretrained(tmp_path)
    assert torch.equal(draw(kind.from_pretrained(str(tmp_path), trust_remote_code=True)), draw(pipe))
    MMDiTPipeline(randomized(tiny_model(), seed=2), pipe.scheduler).save_pretrained(tmp_path)
    assert not any(tmp_path.glob("guide/*.safetensors")) and MMDiTPipeline.from_pretrained(tmp_path).guide is None


@pytest.mark.parametrize("is_balanced", [False, True])
def test_distillation_builds_the_guide_in(is_balanced):
    pipe, student = guided_pipeline(class_names=None), tiny_model(class_names=None, jump_embedding=True)
    pipe.register_to_config(balanced_guidance=is_balanced)
    objective = Distillation(pipe.transformer, 2.0, {}, 1.0, 1, guide=pipe.guide, is_balanced=is_balanced)
    batch = objective.draw({"data": torch.zeros(1, 3, 8, 8)}, Draws(0, 0, 1, range(1), torch.device("cpu")))
    taught = batch["noise"] - draw(pipe, latents=batch["noise"], num_inference_steps=1, output_type="latent")
    error = student(batch["noise"], 1000, jump=torch.tensor([1000.0])).sample - taught
    torch.testing.assert_close(objective.losses(student, batch)["distillation"], error.square().mean())


@pytest.mark.parametrize(("steps", "last_followed"), [(100, 30), (800, 200), (10_000, 2000)])
def test_the_guide_is_the_average_of_early_on(steps, last_followed):
    average = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    guide = Guide(average, GUIDE)
    for step in range(1, steps + 1):
        average.weight.fill_(step)
        guide.update(step, step / steps)
    assert guide.model.weight.item() == last_followed


def test_a_new_pipeline_is_guided_without_labels_too_and_takes_euler_steps(shapes, tmp_path):
    pipe = MMDiTPipeline.from_pretrained(train(tmp_path, shapes, 10, label_column="none"))
    assert isinstance(pipe.scheduler, FlowMatchEulerDiscreteScheduler) and pipe.config.second_order
    assert torch.equal(pipe.guide.output.weight, final_state(tmp_path)["guide/output.weight"])
    assert not torch.equal(draw(pipe), draw(pipe, guidance_scale=1))


def gaussian_error(steps, second_order, scheduler=None):
    """A new preconditioned model is the exact flow to a Gaussian, which takes noise z to 0.5 z."""
    pipe = tiny_pipeline(scheduler or FlowMatchEulerDiscreteScheduler(shift=1.5), data_std=0.5)
    pipe.transformer.output.weight.data.zero_()
    pipe.transformer.output.bias.data.zero_()
    pipe.register_to_config(second_order=second_order)
    call = {"class_labels": 0, "num_inference_steps": steps, "output_type": "latent"}
    return (draw(pipe, latents=torch.ones(1, 3, 8, 8), **call) - 0.5).abs().max().item()


def test_extrapolation_makes_euler_second_order_and_leaves_other_schedulers_alone():
    assert gaussian_error(10, True) < gaussian_error(10, False) / 3
    assert gaussian_error(40, True) < gaussian_error(20, True) / 3.5
    assert gaussian_error(5, True, DPMSolverMultistepScheduler()) == gaussian_error(
        5, False, DPMSolverMultistepScheduler()
    )


@pytest.mark.parametrize("size", [(32, 32), (19, 45), (1, 1)])
def test_balanced_guidance_changes_neither_the_mean_colour_nor_any_octaves_strength(size):
    better, worse, noisy = torch.randn(3, 2, 3, *size, generator=seeded())
    bands = torch.stack(detail_bands(noisy))
    torch.testing.assert_close(bands.sum(0), noisy - noisy.mean((2, 3), keepdim=True))

    push = Guidance(3.0, is_balanced=True).steer(better, worse, noisy) - better
    assert push.mean((2, 3)).abs().max() < 1e-5
    assert (push * bands).mean((2, 3, 4)).abs().max() < 1e-5
    if size != (1, 1):
        assert (push - 2 * (better - worse)).norm() < 0.1 * push.norm(), "all else of the push is kept"


def test_balance_is_stored_and_applies_only_to_a_guide(tmp_path):
    plain, pipe = guided_pipeline(), guided_pipeline()
    pipe.register_to_config(balanced_guidance=True)
    pipe.save_pretrained(tmp_path)
    images = draw(MMDiTPipeline.from_pretrained(tmp_path), class_labels=0)
    torch.testing.assert_close(images, draw(pipe, class_labels=0), atol=1e-4, rtol=0)
    assert not torch.allclose(images, draw(plain, class_labels=0), atol=0.01)
    plain.guide = pipe.guide = None
    assert torch.equal(draw(pipe, class_labels=0), draw(plain, class_labels=0))
