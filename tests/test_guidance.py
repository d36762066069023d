"""Steering away from a weaker model, and second-order Euler steps."""

import pytest
import torch
from diffusers import DiffusionPipeline, DPMSolverMultistepScheduler, FlowMatchEulerDiscreteScheduler
from helpers import draw, final_state, randomized, seeded, tiny_model, tiny_pipeline, train

from mmdit_diffusers import MMDiTPipeline
from mmdit_diffusers.data.draws import Draws
from mmdit_diffusers.engine.guide import Guide
from mmdit_diffusers.objectives.distillation import Distillation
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


def test_distillation_builds_the_guide_in():
    pipe, student = guided_pipeline(class_names=None), tiny_model(class_names=None, jump_embedding=True)
    objective = Distillation(pipe.transformer, 2.0, {}, 1.0, teacher_steps=1, guide=pipe.guide)
    batch = objective.draw({"data": torch.zeros(1, 3, 8, 8)}, Draws(0, 0, 1, range(1), torch.device("cpu")))
    taught = batch["noise"] - draw(pipe, latents=batch["noise"], num_inference_steps=1, output_type="latent")
    error = student(batch["noise"], 1000, jump=torch.tensor([1000.0])).sample - taught
    torch.testing.assert_close(objective.losses(student, batch)["distillation"], error.square().mean())


@pytest.mark.parametrize(("steps", "last_followed"), [(100, 30), (2000, 400), (10_000, 1200)])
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


def test_a_stored_interval_is_the_default_of_a_call(tmp_path):
    pipe = tiny_pipeline()
    pipe.register_to_config(guidance_scale=2.0, guidance_interval=[0, 0.6])
    pipe.save_pretrained(tmp_path)
    stored = draw(MMDiTPipeline.from_pretrained(tmp_path))
    assert torch.equal(stored, draw(pipe, guidance_interval=(0, 0.6)))
    assert not torch.allclose(stored, draw(pipe, guidance_interval=(0, 1)))
