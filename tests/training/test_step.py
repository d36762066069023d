"""One step: on values, and traced on tensors that have none, as it would run on a GPU."""

import contextlib
import dataclasses
import itertools
from types import SimpleNamespace

import pytest
import torch
from helpers import tiny_model, train
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mmdit_diffusers import api
from mmdit_diffusers.data import source as sources
from mmdit_diffusers.data.captions import Captions
from mmdit_diffusers.data.draws import Draws
from mmdit_diffusers.engine.graphed_step import GraphedStep
from mmdit_diffusers.engine.runtime import Runtime
from mmdit_diffusers.engine.state import TrainState
from mmdit_diffusers.engine.step import Step
from mmdit_diffusers.objectives.denoising import Denoising
from mmdit_diffusers.recipe.defaults import ADAMW, MUON, WHITENING
from mmdit_diffusers.recipe.schema import Optimization
from mmdit_diffusers.tasks.encoding import build_source

CPU = torch.device("cpu")
OPTIMIZATION = Optimization(ADAMW, dataclasses.replace(MUON, whitening=WHITENING), 1.0, 17, None)


def make_step(scaled):
    model = tiny_model(conv_channels=4, data_std=0.5, mlp_kernel_size=3, gaussian_head=True, pixel_range=True)
    state, objective = TrainState(model, OPTIMIZATION, CPU, "fp16" if scaled else "no"), Denoising(model)
    state.progress.step = 1  # between two refreshes of the whitening
    batch = objective.draw({"data": torch.ones(4, 3, 8, 8)}, Draws(0, 0, 4, range(4), CPU))
    return Step(state, model, objective, Runtime("no"), 1), batch


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
@pytest.mark.parametrize("good_steps_before", [0, 2])
def test_a_non_finite_step_changes_nothing(poison, good_steps_before):
    step, batch = make_step(scaled=True)
    for _ in range(good_steps_before):
        step(batch, 0.01)
    before = {name: value.clone() for name, value in step.state.tensors().items()}
    step(batch | {"data": batch["data"] * poison}, 0.01)
    torch.testing.assert_close(step.state.tensors(), before | {"failed_in_a_row": torch.ones(())}, atol=0, rtol=0)
    report = step.report()
    assert (report.skipped_steps, bool(report.losses), step.state.scaler.scale) == (1, good_steps_before > 0, 2**15)
    step(batch, 0.01)
    assert step.report().failures_in_a_row == 0
    assert all(value.isfinite().all() for value in step.state.tensors().values())


def test_loss_scaling_does_not_change_the_step():
    (plain, batch), (scaled, _) = make_step(scaled=False), make_step(scaled=True)
    plain(batch, 0.01)
    scaled(batch, 0.01)
    torch.testing.assert_close(scaled.state.tensors(), plain.state.tensors())


@pytest.mark.parametrize("has_room", [True, False])
def test_batches_of_several_shapes_get_a_graph_each_or_none(has_room, graphs_on_cpu, monkeypatch, capsys):
    plain, square = make_step(scaled=False)
    graphed = GraphedStep(plain, square)
    if not has_room:
        monkeypatch.setattr("mmdit_diffusers.engine.graphed_step.Graph", lambda *_: torch.empty(2**58))
    for step, size in enumerate([(4, 12), (8, 8), (4, 12)]):
        batch = plain.objective.draw({"data": torch.ones(4, 3, *size)}, Draws(0, step, 4, range(4), CPU))
        plain.state.optimizer.zero_gradients()
        expected = [plain.backward(**batch), *map(torch.clone, plain.state.optimizer.gradients())]
        torch.testing.assert_close([graphed.compute_gradients(batch), *plain.state.optimizer.gradients()], expected)
    assert len(graphed.pass_graphs) == 2 * has_room and capsys.readouterr().out.count("without") == (not has_room)


class Audit(TorchDispatchMode):
    """Collects the operations that would stall or slow a GPU."""

    def __init__(self):
        super().__init__()
        self.norms, self.faults = 0, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.name(), kwargs or {}
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags):
            masks = [index for index in tree_leaves(args[1:]) if getattr(index, "dtype", None) == torch.bool]
            if masks or name != "aten::index.Tensor":
                self.faults.append(f"{name} reads on the host")
        result = operation(*args, **kwargs)
        tensors = [value for value in tree_leaves((args, kwargs, result)) if isinstance(value, torch.Tensor)]
        if any(tensor.device.type == "cpu" for tensor in tensors):
            self.faults.append(f"{name} has a tensor on the CPU")
        if any(kind in name for kind in ("layer_norm", "group_norm", "rms_norm")) and "backward" not in name:
            self.norms += 1
            if tree_leaves(result)[0].dtype == torch.float32:
                self.faults.append(f"{name} gives float32")
        return result


@pytest.fixture
def job(kind, shapes, tmp_path, monkeypatch):
    """The task and the recipe that the trainer builds for this kind of run."""
    built = SimpleNamespace()

    def fit(job, start):
        built.task, built.recipe = api.build_task(job), job.run.recipe
        raise SystemExit

    monkeypatch.setattr(api, "fit", fit)
    with pytest.raises(SystemExit):
        train(
            tmp_path, shapes, **kind | ({} if {"objective", "rank", "distill_from"} & set(kind) else {"preset": "mini"})
        )
    return built


def hollow(value, device):
    return tree_map_only(torch.Tensor, lambda real: torch.empty(real.shape, dtype=real.dtype, device=device), value)


def hollow_out(job, device, precision, monkeypatch):
    """Its step and batches, with every tensor replaced by one on `device` that has no values."""
    task, batching = job.task, job.recipe.batching
    objective = task.objective
    for model in filter(None, [task.model, getattr(objective, "teacher", None), getattr(objective, "guide", None)]):
        for layer in model.modules():
            for name, weight in list(layer.named_parameters(recurse=False)):
                setattr(layer, name, torch.nn.Parameter(hollow(weight, device), weight.requires_grad))
    if hasattr(objective, "null"):
        objective = dataclasses.replace(objective, null=hollow(objective.null, device))
    task.objective = objective
    fields = {}
    for name, field in task.samples.fields.items():
        padding = {"padded_length": 5} if isinstance(field, Captions) else {}
        fields[name] = dataclasses.replace(field, **hollow(field.tensors(), device), **padding)

    # These three happen once a run or an epoch, and need values or a driver.
    monkeypatch.setattr(sources.Samples, "fits", lambda *_: True)
    monkeypatch.setattr(sources, "epoch_order", lambda seed, epoch, count: torch.arange(count, device=device))
    monkeypatch.setattr(torch, "Generator", lambda device: SimpleNamespace(manual_seed=lambda seed: None))
    runtime = Runtime("no")
    runtime.device = device
    runtime.autocast = contextlib.nullcontext
    source = build_source(sources.Samples(fields, hollow(task.samples.rows, device)), batching, runtime.device, 0, 1)
    state = TrainState(task.model, job.recipe.optimization, device, precision)
    return Step(state, task.model, objective, runtime, 2), itertools.starmap(task.draw, source.batches(0))


@contextlib.contextmanager
def cuda_autocast(dtype):
    """`torch.autocast` would turn itself off, for want of a GPU."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", dtype)
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)
        torch.clear_autocast_cache()


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_on_fake_cuda_tensors_nothing_waits_strays_or_widens(job, precision, dtype, monkeypatch):
    monkeypatch.setattr(FakeTensorMode, "__deepcopy__", lambda mode, memo: mode, raising=False)  # for the EMA
    with FakeTensorMode(), torch.no_grad():  # the backward pass would need a driver
        step, batches = hollow_out(job, torch.device("cuda", 0), precision, monkeypatch)
        with Audit() as audit:
            batch = next(batches)
            with cuda_autocast(dtype):
                losses = step.objective.losses(step.model, batch)
            step.state.optimizer.prepare(0, 0.01)
            step.apply_gradients()
    assert audit.faults == [] and audit.norms > 3
    assert {(loss.device.type, loss.dtype) for loss in losses.values()} == {("cuda", torch.float32)}


def test_on_meta_tensors_the_backward_pass_neither_waits_nor_strays(job, monkeypatch):
    step, batches = hollow_out(job, torch.device("meta"), "fp16", monkeypatch)
    with Audit() as audit:
        step(next(batches), 0.01)
    assert [fault for fault in audit.faults if "float32" not in fault] == []
    assert step.unreported[0].is_meta


def test_the_audit_finds_each_fault():
    with FakeTensorMode():
        tokens = torch.empty(2, 4, device="cuda", dtype=torch.float16)
        with Audit() as audit, cuda_autocast(torch.float16), contextlib.suppress(RuntimeError):
            (torch.nn.functional.layer_norm(tokens, [4]) * torch.ones(())).sum().item()
    assert {fault.split(" ", 1)[1] for fault in audit.faults} == {
        "gives float32",
        "has a tensor on the CPU",
        "reads on the host",
    }
