import copy

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from helpers import tiny_model
from torch import nn

from mmdit_diffusers.data.batches import Draws
from mmdit_diffusers.objectives.denoising import Denoising
from mmdit_diffusers.training import optimizer as module
from mmdit_diffusers.training.optimizer import Optimizer
from mmdit_diffusers.training.step import Step


def run_beside(ours, model, theirs, twin):
    for _ in range(5):
        x = torch.randn(32, 6)
        for network in (model, twin):
            network(x).square().mean().mul(100).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        ours.step(), theirs.step(), theirs.zero_grad()


def test_adamw_and_clipping_match_torch():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 3))
    twin, ours = copy.deepcopy(model), Optimizer(model, muon=False, weight_decay=0.1)
    ours.rate.fill_(0.01)
    run_beside(ours, model, torch.optim.AdamW(twin.parameters(), 0.01, (0.9, 0.95), weight_decay=0.1), twin)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_stacked_muon_matches_torch(monkeypatch):
    monkeypatch.setattr(module, "SMALL_PRODUCT", 0)  # torch's is in bf16 at every size
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(*shape, bias=False) for shape in [(6, 6), (6, 6), (6, 12), (12, 4)]))
    twin, ours = copy.deepcopy(model), Optimizer(model, muon=True, muon_dtype=torch.bfloat16)
    ours.rate.fill_(0.01)
    theirs = torch.optim.Muon(twin.parameters(), 0.01, 0.0, module.MOMENTUM, adjust_lr_fn="match_rms_adamw")
    run_beside(ours, model, theirs, twin)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1.5e-3, rtol=0)


def test_whitening_learns_the_faint_directions_of_correlated_inputs():
    def final_loss(whiten):
        torch.manual_seed(0)
        model, truth = nn.Linear(64, 4, bias=False), torch.randn(64, 4)
        optimizer, scales = Optimizer(model, muon=True, whiten=whiten), torch.tensor([1.0] * 16 + [0.1] * 48)
        for step in range(800):
            x = torch.randn(16, 64) * scales
            (model(x) - x @ truth + torch.randn(16, 4)).square().mean().backward()
            optimizer.rate.fill_(0.04 * (1 - step / 800))
            optimizer.refresh(step), optimizer.step()
        return (model.weight.T - truth)[16:].square().mean()

    assert final_loss(True) < 0.7 * final_loss(False)


@pytest.mark.parametrize("stop", [7, 10, 595, 615])
def test_whitening_resumes_exactly_between_refreshes(stop):
    def run(steps, state=None):
        torch.manual_seed(0)
        optimizer = Optimizer(nn.Linear(8, 4), muon=True, whiten=True)
        optimizer.rate.fill_(0.01)
        for name, tensor in (state or {}).items():
            optimizer.tensors()[name].copy_(tensor)
        for step in steps:
            optimizer.gradient.normal_(generator=torch.Generator().manual_seed(step))[4:16] = 0  # those are padding
            optimizer.refresh(step), optimizer.step()
        return optimizer.tensors()

    whole, resumed = run(range(stop - 7, stop + 20)), run(range(stop, stop + 20), run(range(stop - 7, stop)))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)


def test_a_whitener_inverts_the_damped_covariance_even_of_nothing():
    momentum = torch.stack([torch.zeros(2, 3), torch.tensor([[2.0, 0, 0], [0, 0, 0]])])
    whitener, damping = module.Whitener(momentum, torch.float32), 0.5
    whitener.observe(), whitener.invert(damping)
    expected = 1 / (torch.tensor([[0, 0, 0], [3, 0, 0]]) + damping)
    torch.testing.assert_close(whitener.inverse, torch.diag_embed(expected))


@pytest.mark.parametrize("steps", [50, 500])
def test_the_averages_length_follows_the_runs(steps):
    model = nn.Linear(1, 1, bias=False)
    optimizer = Optimizer(model, muon=False)
    for step in range(1, steps + 1):
        model.weight.data.fill_(step / steps)
        optimizer.step()
    assert optimizer.averaged.weight.item() == pytest.approx(0.95, abs=0.01)


def make_step(device="cpu", **config):
    AcceleratorState._reset_state(reset_partial_state=True)
    model = tiny_model(
        conv_channels=4, data_std=0.5, mlp_kernel_size=3, gaussian_head=True, pixel_range=True, **config
    ).to(device)
    objective = Denoising(model.noise_levels, model.config.prediction_type != "epsilon")
    step = Step(Accelerator(cpu=True), model, objective, Optimizer(model, muon=True, whiten=True))
    step.optimizer.rate.fill_(0.01)
    batch = objective.draw({"data": torch.ones(4, 3, 8, 8)}, Draws(0, 0, 4, range(4), torch.device("cpu")))
    return step, {key: value.to(device) for key, value in batch.items()}


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
@pytest.mark.parametrize("good_steps_before", [0, 2])
def test_a_non_finite_step_changes_nothing(poison, good_steps_before):
    step, batch = make_step()
    step.scaler = torch.amp.GradScaler("cpu", 1024.0)
    for _ in range(good_steps_before):
        step(batch)
    before = {name: value.clone() for name, value in step.optimizer.tensors().items()}
    step(batch | {"data": batch["data"] * poison})
    torch.testing.assert_close(step.optimizer.tensors(), before | {"failed_in_a_row": torch.ones(())}, atol=0, rtol=0)
    assert step.scaler.get_scale() == 512 and step.totals[1] == good_steps_before
    step(batch)
    assert step.optimizer.failed_in_a_row == 0 and step.optimizer.weights.isfinite().all()


def test_a_scaler_does_not_change_the_step():
    (plain, batch), (scaled, _) = make_step(), make_step()
    scaled.scaler = torch.amp.GradScaler("cpu")
    plain(batch), scaled(batch)
    torch.testing.assert_close(scaled.optimizer.tensors(), plain.optimizer.tensors())


@pytest.mark.parametrize("prediction_type", ["flow_prediction", "epsilon"])
def test_a_step_never_reads_a_value_from_the_device(prediction_type):
    """Meta tensors have no values, so anything that would wait for a GPU, or break a CUDA graph, raises."""
    step, batch = make_step("meta", prediction_type=prediction_type)
    step(batch)
    assert step.totals.is_meta
