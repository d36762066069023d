import pytest
import torch
from diffusers import DDPMScheduler
from helpers import tiny_model, tiny_vae

from mmdit_diffusers.data.draws import Draws
from mmdit_diffusers.objectives.autoencoding import Reconstructor
from mmdit_diffusers.objectives.denoising import Denoising
from mmdit_diffusers.objectives.distillation import Distillation


def drawn(objective, count=4):
    batch = {"data": torch.randn(count, 3, 8, 8), "class_labels": torch.arange(count) % 3}
    return objective.draw(batch, Draws(0, 0, count, range(count), torch.device("cpu")))


def test_flow_loss_is_on_noise_minus_data():
    model = tiny_model()
    objective = Denoising(model, logit_mean=0.5)
    batch = drawn(objective)
    sigma = batch["timestep"].view(-1, 1, 1, 1) / 1000
    prediction = model((1 - sigma) * batch["data"] + sigma * batch["noise"], batch["timestep"], batch["class_labels"])
    torch.testing.assert_close(
        objective.losses(model, batch)["denoising"],
        (prediction.sample - batch["noise"] + batch["data"]).square().mean(),
    )
    logits = (drawn(objective, 1000)["timestep"] / 1000).logit()
    assert (logits.mean().item(), logits.std().item()) == pytest.approx((0.5, 1), abs=0.02)


def test_ddpm_loss_is_algorithm_1():
    model = tiny_model(prediction_type="epsilon")
    objective = Denoising(model)
    batch = drawn(objective)
    noisy = DDPMScheduler().add_noise(batch["data"], batch["noise"], batch["timestep"].long())
    prediction = model(noisy, batch["timestep"], batch["class_labels"]).sample
    torch.testing.assert_close(
        objective.losses(model, batch)["denoising"], (prediction - batch["noise"]).square().mean()
    )
    assert drawn(objective, 1000)["timestep"].tolist() == list(range(1000))


def test_a_jump_is_a_guided_teacher_step_and_then_the_students_own_jump():
    teacher, student = tiny_model(), tiny_model(jump_embedding=True)
    objective = Distillation(teacher, 2.0, {"class_labels": torch.tensor([3])}, shift=1.0, teacher_steps=16)
    places = drawn(objective, 500)
    assert (places["end"] < places["start"]).all() and places["start"].unique().tolist() == list(range(1, 17))
    batch = drawn(objective, 1) | {"start": torch.tensor([16.0]), "end": torch.tensor([8.0])}
    x, label = batch["noise"], batch["class_labels"]
    middle = x - (2 * teacher(x, 1000, label).sample - teacher(x, 1000).sample) / 16
    end = middle - 7 / 16 * student(middle, 937.5, label, jump=torch.tensor([437.5])).sample
    error = student(x, 1000, label, jump=torch.tensor([500.0])).sample - (x - end) / 0.5
    torch.testing.assert_close(objective.losses(student, batch)["distillation"], error.square().mean())


def test_a_student_in_pixels_is_asked_for_nothing_beyond_their_range():
    teacher, student = tiny_model(pixel_range=True), tiny_model(pixel_range=True, jump_embedding=True)
    objective = Distillation(teacher, 100.0, {"class_labels": torch.tensor([3])}, shift=1.0, teacher_steps=16)
    batch = drawn(objective) | {"start": torch.full((4,), 16.0), "end": torch.full((4,), 15.0)}
    # From sigma 1, two velocities differ as their clean images do.
    assert 0 < objective.losses(student, batch)["distillation"] <= 2**2


def test_the_divergence_is_that_of_diffusers():
    vae, images = tiny_vae(), torch.randn(2, 3, 8, 8)
    reconstruction, divergence = Reconstructor(vae)(images, torch.zeros(2, 4, 4, 4))
    torch.testing.assert_close(reconstruction, vae(images).sample)
    torch.testing.assert_close(divergence, vae.encode(images).latent_dist.kl().mean() / 64)
