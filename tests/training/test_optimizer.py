import copy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from helpers import exit_codes, free_port, start_function, tiny_model
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from mmdit_diffusers.engine import muon
from mmdit_diffusers.engine.optimizer import Optimizer
from mmdit_diffusers.engine.scaler import LossScaler
from mmdit_diffusers.engine.state import TrainState
from mmdit_diffusers.recipe.defaults import ADAMW, MUON, WHITENING
from mmdit_diffusers.recipe.schema import Optimization

CPU = torch.device("cpu")
PLAIN = Optimization(ADAMW, MUON, max_grad_norm=1.0, ema_power=17, ema_decay=None)
WHITENED = replace(PLAIN, muon=replace(MUON, whitening=WHITENING))


def run_beside(ours, model, theirs, twin):
    for step in range(5):
        x = torch.randn(32, 6)
        for network in (model, twin):
            network.zero_grad()
            network(x).square().mean().mul(100).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        ours.prepare(step, 0.01)
        ours.step()
        theirs.step()


def test_adamw_and_clipping_match_torch():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 3))
    twin = copy.deepcopy(model)
    theirs = torch.optim.AdamW(twin.parameters(), 0.01, (0.9, 0.95), weight_decay=ADAMW.weight_decay)
    run_beside(Optimizer(model, replace(PLAIN, muon=None)), model, theirs, twin)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_stacked_muon_matches_torch(monkeypatch):
    monkeypatch.setattr(muon, "SMALL_PRODUCT", 0)  # torch's is in bf16 at every size
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(*shape, bias=False) for shape in [(6, 6), (6, 6), (6, 12), (12, 4)]))
    twin = copy.deepcopy(model)
    ours = Optimizer(model, replace(PLAIN, muon=replace(MUON, weight_decay=1.0)), torch.bfloat16)
    theirs = torch.optim.Muon(twin.parameters(), 0.01, 1.0, MUON.momentum, adjust_lr_fn="match_rms_adamw")
    run_beside(ours, model, theirs, twin)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1.5e-3, rtol=0)


def test_weights_stay_bounded_under_a_gradient_that_never_changes():
    """The worst case. Muon alone would have moved them by 30."""
    model = nn.Linear(4, 4)
    optimizer = Optimizer(model, PLAIN)
    model.weight.grad, model.bias.grad = torch.eye(4), torch.ones(4)
    optimizer.prepare(0, 0.1)
    for _ in range(1000):
        optimizer.step()
    assert 2 < model.weight.abs().max() < 5 and model.bias.abs().max() <= 1.01 / ADAMW.weight_decay


def test_whitening_learns_the_faint_directions_of_correlated_inputs():
    def final_loss(recipe):
        torch.manual_seed(0)
        model, truth = nn.Linear(64, 4, bias=False), torch.randn(64, 4)
        optimizer = Optimizer(model, replace(recipe, muon=replace(recipe.muon, weight_decay=0)))
        scales = torch.tensor([1.0] * 16 + [0.1] * 48)
        for step in range(800):
            x = torch.randn(16, 64) * scales
            optimizer.drop_gradients()
            (model(x) - x @ truth + torch.randn(16, 4)).square().mean().backward()
            optimizer.prepare(step, 0.04 * (1 - step / 800))
            optimizer.step()
        return (model.weight.T - truth)[16:].square().mean()

    assert final_loss(WHITENED) < 0.7 * final_loss(PLAIN)


@pytest.mark.parametrize("stop", [7, 10, 595, 615])
def test_whitening_resumes_exactly_between_refreshes(stop):
    def run(steps, saved=None):
        torch.manual_seed(0)
        state = TrainState(nn.Linear(8, 4), WHITENED, CPU, "no")
        for name, tensor in (saved or {}).items():
            state.tensors()[name].copy_(tensor)
        for step in steps:
            for gradient in state.optimizer.gradients():
                gradient.normal_(generator=torch.Generator().manual_seed(step))
            state.optimizer.prepare(step, 0.01)
            state.apply_gradients()
        return state.tensors()

    whole, resumed = run(range(stop - 7, stop + 20)), run(range(stop, stop + 20), run(range(stop - 7, stop)))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)


def test_a_whitener_inverts_the_damped_covariance_even_of_nothing():
    whitener, damping = muon.Whitener(2, 3, WHITENING, CPU, torch.float32), 0.5
    whitener.observe(torch.stack([torch.zeros(2, 3), torch.tensor([[2.0, 0, 0], [0, 0, 0]])]))
    whitener.invert(damping)
    expected = 1 / (torch.tensor([[0, 0, 0], [3, 0, 0]]) + damping)
    torch.testing.assert_close(whitener.inverse, torch.diag_embed(expected))


@pytest.mark.parametrize("steps", [50, 500])
def test_the_averages_length_follows_the_runs(steps):
    state = TrainState(nn.Linear(1, 1, bias=False), PLAIN, CPU, "no")
    for step in range(1, steps + 1):
        state.model.weight.data.fill_(step / steps)
        state.apply_gradients()
    assert state.ema.model.weight.item() == pytest.approx(0.95, abs=0.01)


def test_the_average_shares_frozen_weights():
    model = nn.Linear(2, 2)
    model.weight.requires_grad_(False)
    average = TrainState(model, PLAIN, CPU, "no").ema.model
    assert average.weight is model.weight and average.bias is not model.bias and model.bias.requires_grad


def test_the_loss_scale_follows_torchs(monkeypatch):
    monkeypatch.setattr("mmdit_diffusers.engine.scaler.GROWTH_INTERVAL", 3)
    weight = nn.Parameter(torch.ones(()))
    ours, theirs = LossScaler(CPU, enabled=True), torch.amp.GradScaler("cpu", growth_interval=3)
    for is_finite in [1, 0, 0, 1, 1, 1, 1, 1, 0, 1, 1, 1, 1]:
        weight.grad = None
        theirs.scale(weight / torch.tensor(is_finite)).backward()
        theirs.step(torch.optim.SGD([weight], 0))
        theirs.update()
        ours.update(torch.tensor(float(is_finite)))
        assert ours.state_dict().items() <= theirs.state_dict().items()


def compare_sharded_with_whole(rank, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    mesh, images = init_device_mesh("cpu", (2,)), torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    whole, sharded = (tiny_model(conv_channels=5, mlp_kernel_size=3) for _ in range(2))
    for module in [*sharded.blocks, sharded]:
        fully_shard(module, mesh=mesh)
    for model, batch in [(whole, images), (sharded, images.chunk(2)[rank])]:
        optimizer = Optimizer(model, replace(WHITENED, adamw=replace(ADAMW, eps=1e-5)))
        for step in range(9, 12):
            optimizer.drop_gradients()
            (model(batch, 500).sample - batch).square().mean().backward()
            optimizer.prepare(step, 0.01)
            optimizer.step()
    assert all(stack.momentum.shape[1] < stack.shape[0] for stack in optimizer.stacks)
    result = {name: weight.full_tensor() for name, weight in sharded.named_parameters()}
    torch.testing.assert_close(result, dict(whole.named_parameters()), atol=1e-4, rtol=0)
    dist.destroy_process_group()


def test_a_sharded_model_takes_the_same_steps():
    port = free_port()
    assert exit_codes(*(start_function(compare_sharded_with_whole, rank, port) for rank in range(2))) == [0, 0]
