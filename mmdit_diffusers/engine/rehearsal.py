"""A stand-in for a sharded step, for trials that may fail.

A sharded pass that failed in one process would leave the others waiting for it.
"""

from torch import nn

from ..tasks.weights import with_weights
from .shards import whole
from .state import TrainState
from .step import Step


def rehearsal(step: Step) -> Step:
    """The same layers and activations, unsharded. All blocks share their weights, which so take little memory."""
    sharding = step.state.sharding
    assert sharding is not None
    by_role: dict[object, nn.Parameter] = {}
    weights = {}
    for name, weight in step.state.model.named_parameters():
        block = next((f"{block}." for block in sharding.block_names if name.startswith(f"{block}.")), "")
        role = (bool(block), name.removeprefix(block), weight.shape)
        if role not in by_role:
            by_role[role] = nn.Parameter(whole(weight.detach()).clone(), weight.requires_grad)
        weights[name] = by_role[role]
    model = with_weights(sharding.layers, weights)
    runtime = step.runtime
    state = TrainState(model, step.state.recipe, runtime.device, runtime.precision)
    return Step(state, model, step.objective, runtime, step.passes)
