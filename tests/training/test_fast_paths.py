"""What happens when a fast path fails its trial, and whether the CUDA tests would notice what a trial cannot."""

import logging
import os
import resource

import psutil
import pytest
import stand_in
import test_cuda
import torch
from clusters import assert_same_stored
from helpers import assert_same_state, draw, exit_codes, start, start_ranks, tiny_pipeline, train, train_words
from test_cuda import early_whitening, replays  # noqa: F401
from torch._inductor import config as inductor

from mmdit_diffusers import modeling_mmdit
from mmdit_diffusers.engine import fast_paths, muon
from mmdit_diffusers.engine.checkpoint import Checkpoint
from mmdit_diffusers.engine.ema import Ema
from mmdit_diffusers.engine.muon import Whitener
from mmdit_diffusers.errors import UserError
from mmdit_diffusers.objectives.denoising import Denoising
from mmdit_diffusers.pipeline_mmdit import logger


@pytest.fixture(scope="module")
def plain(shapes, tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"), shapes)


@pytest.fixture
def compiling_by_default(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(fast_paths, "suits_compiling", lambda device: True)
    monkeypatch.setattr(fast_paths, "COMPILE_STEPS", 0)
    yield
    torch.compiler.reset()


def assert_falls_back(flag, reason, shapes, plain, tmp_path, capsys):
    """By default in one line, to the very run that never tried; and when it was asked for, not at all."""
    assert_same_state(plain, train(tmp_path / "default", shapes))
    [line] = [line for line in capsys.readouterr().out.splitlines() if "without" in line]
    assert line.startswith(f"Training goes on without --{flag}: ") and reason in line
    with pytest.raises(SystemExit, match=f"--{flag} cannot be used here: .*{reason}"):
        train(tmp_path / "asked", shapes, **{flag: True})


def test_a_compiler_that_fails(compiling_by_default, shapes, plain, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "compiled"))
    with inductor.patch({"cpp.cxx": ("false",)}):
        assert_falls_back("compile", "InductorError", shapes, plain, tmp_path, capsys)


def test_a_compiler_that_gets_it_wrong(compiling_by_default, shapes, plain, tmp_path, capsys, monkeypatch):
    """The fault is inside the gated MLP, where a new model's zeros would hide it."""

    def swap_activation(graph, example_inputs):
        for node in graph.graph.find_nodes(op="call_function", target=torch.nn.functional.gelu):
            node.target, node.kwargs = torch.tanh, {}
        graph.recompile()
        return graph

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: compile(function, backend=swap_activation))
    assert_falls_back("compile", "differs", shapes, plain, tmp_path, capsys)


def read_on_the_host(monkeypatch):
    normalize = modeling_mmdit.normalize
    monkeypatch.setattr(modeling_mmdit, "normalize", lambda x, eps: normalize(x, eps + 0 * x.sum().item()))


def go_round_the_graph(monkeypatch):
    """Work that the recording does not see, as a kernel on another stream would be."""
    sinusoids = modeling_mmdit.sinusoids

    def through_numpy(values, *args, **kwargs):
        return sinusoids(torch.from_numpy(values.numpy().copy()), *args, **kwargs)

    monkeypatch.setattr(modeling_mmdit, "sinusoids", through_numpy)


def update_the_average_round_the_graph(monkeypatch):
    update = Ema.update

    def through_numpy(ema, step):
        with torch.utils._python_dispatch._disable_current_modes():
            update(ema, step)

    monkeypatch.setattr(Ema, "update", through_numpy)


GRAPH_FAULTS = [(read_on_the_host, "capturing"), (go_round_the_graph, "differs")]


@pytest.mark.parametrize(("fault", "reason"), [*GRAPH_FAULTS, (update_the_average_round_the_graph, "differs")])
def test_a_graph_that_fails_in_training(fault, reason, shapes, plain, graphs_on_cpu, tmp_path, capsys, monkeypatch):
    fault(monkeypatch)
    assert_falls_back("cuda_graph", reason, shapes, plain, tmp_path, capsys)


@pytest.mark.parametrize(("fault", "reason"), GRAPH_FAULTS)
def test_a_graph_that_fails_in_sampling(fault, reason, graphs_on_cpu, monkeypatch):
    fault(monkeypatch)
    lines = []
    monkeypatch.setattr(logger, "handlers", [logging.Handler()])
    monkeypatch.setattr(logger.handlers[0], "emit", lambda record: lines.append(record.getMessage()))
    plain, default, asked = (tiny_pipeline(timestep_scale=1.0) for _ in range(3))
    plain.cuda_graphs, asked.cuda_graphs = False, True
    for _ in range(2):
        assert torch.equal(draw(default, num_inference_steps=20), draw(plain, num_inference_steps=20))
    assert len(lines) == 1 and reason in lines[0]
    with pytest.raises(UserError, match=reason):
        draw(asked, num_inference_steps=20)


def test_trials_that_pass_leave_the_state_untouched(shapes, plain, graphs_on_cpu, tmp_path):
    assert_same_state(plain, train(tmp_path, shapes, cuda_graph=True))


def with_graphs():
    stand_in.install(pytest.MonkeyPatch())


def with_graphs_and_muon_shared_out():
    with_graphs()
    muon.WORTH_SHARING["cpu"] = 0


def with_graphs_that_fail_in_one_process():
    with_graphs()
    if os.environ["RANK"] == "1":
        go_round_the_graph(pytest.MonkeyPatch())


@pytest.mark.parametrize("prepare", [with_graphs_and_muon_shared_out, with_graphs_that_fail_in_one_process])
def test_two_ranks_agree_on_graphs_and_match_one_process(prepare, shapes, plain, tmp_path):
    run, log = tmp_path / "run", tmp_path / "log"
    ranks = start_ranks(["train", *train_words(run, shapes, train_batch_size=2)], log, prepare=prepare)
    assert exit_codes(*ranks) == [0, 0], log.read_text()
    assert ("it failed in another process" in log.read_text()) == (prepare is with_graphs_that_fail_in_one_process)
    assert_same_state(plain, run, 1e-4)


def with_little_memory():
    """Each image in a pass asks the real allocator for a tenth of what the process may still have."""
    room, losses = 20 << 30, Denoising.losses
    limit = psutil.Process().memory_info().vms + room
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

    def greedy(objective, model, batch):
        untouched = [torch.empty(room // 10, dtype=torch.uint8) for _ in batch["data"]]
        return losses(objective, model, batch) if untouched else {}

    Denoising.losses = greedy


def test_running_out_of_memory_splits_the_batch_unless_its_size_was_given(shapes, tmp_path):
    log = tmp_path / "log"
    chosen, given = (train_words(tmp_path / str(size), shapes, 3, train_batch_size=size) for size in (None, 64))
    assert exit_codes(*(start(["train", *words], log, with_little_memory) for words in (chosen, given))) == [0, 1]
    assert "8 passes of 8 images" in log.read_text() and "error: Out of memory" in log.read_text()
    assert_same_state(tmp_path / "None", train(tmp_path / "whole", shapes, 3, train_batch_size=None), 1e-4)


def test_a_large_models_adapter_recomputes_only_if_it_must(shapes, trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(fast_paths, "RECOMPUTE_PARAMETERS", 100_000)
    monkeypatch.setattr(fast_paths, "survives_running_out", lambda device: True)
    recomputed, losses, spare_bytes = [], Denoising.losses, [0]

    def needy(objective, model, batch):
        recomputed.append(model.gradient_checkpointing)
        torch.empty(0 if model.gradient_checkpointing else spare_bytes[0], dtype=torch.uint8)
        return losses(objective, model, batch)

    monkeypatch.setattr(Denoising, "losses", needy)
    train(tmp_path, shapes, 1, pretrained_model_name_or_path=trained, rank=1)
    spare_bytes[0] = 2**58
    train(tmp_path, shapes, 2, pretrained_model_name_or_path=trained, rank=1)
    assert recomputed == [False, False, False, True] and capsys.readouterr().out.count("are recomputed") == 1


def test_a_sharded_run_tries_compiling_on_a_stand_in(compiling_by_default, shapes, plain, tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda forward: compiled.append(type(forward.__self__).__name__) or forward)
    assert_same_stored(plain, train(tmp_path, shapes, shard=True), 1e-4)
    assert compiled == ["Block", "Block", "FSDPBlock", "FSDPBlock"]


def test_the_cuda_tests_notice_a_run_that_loads_nothing(gpu, shapes, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Checkpoint, "load_into", lambda *_: None)
    with pytest.raises(AssertionError):
        test_cuda.test_resuming("no", shapes, tmp_path, capsys)


def test_the_cuda_tests_notice_a_graph_with_stale_whitening(gpu, shapes, tmp_path, request, monkeypatch):
    invert, kept = Whitener.invert, []

    def elsewhere(whitener, damping):
        kept.append(whitener.inverse)
        whitener.inverse = whitener.inverse.clone()
        invert(whitener, damping)

    monkeypatch.setattr(Whitener, "invert", elsewhere)
    fixtures = map(request.getfixturevalue, ["replays", "early_whitening"])
    with pytest.raises(AssertionError, match=r"weights|average|momentum|variance"):
        test_cuda.test_graphs_take_the_same_steps({}, shapes, tmp_path, *fixtures)


def test_the_cuda_tests_notice_that_nothing_was_compiled(gpu, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function: function)
    with pytest.raises(AssertionError):
        test_cuda.test_compiling_takes_the_same_steps(gpu, shapes, tmp_path)
