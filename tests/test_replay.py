"""When a model may be replayed. The replays themselves are in test_cuda.py."""

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from helpers import tiny_model
from peft import LoraConfig

from mmdit_diffusers.modeling_mmdit import MMDiTAttnProcessor
from mmdit_diffusers.replay import MOST_RECORDINGS, RECORDINGS, Replayer, is_plain


class OwnProcessor(MMDiTAttnProcessor):
    pass


CHANGES = {
    "adapter": lambda model: model.add_adapter(LoraConfig(target_modules=["qkv"])),
    "hook": lambda model: model.blocks[1].register_forward_hook(print),
    "offloading": lambda model: add_hook_to_module(model, ModelHook()),
    "compiling": lambda model: model.compile_repeated_blocks(),
    "processor": lambda model: model.set_attn_processor(OwnProcessor()),
    "layerwise casting": lambda model: model.enable_layerwise_casting(torch.bfloat16, torch.float32),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_runs_other_python_is_not_replayed(change):
    model = tiny_model(conv_channels=4, mlp_kernel_size=3, qk_norm=True)
    assert is_plain(model)
    CHANGES[change](model)
    assert not is_plain(model)


def test_few_recordings_are_kept_and_none_outlives_its_model():
    model = tiny_model()
    call = Replayer(lambda hidden_states: hidden_states + 1, model)
    assert all(call(hidden_states=torch.zeros(batch, 3, 8, 8)).eq(1).all() for batch in range(1, 9))
    assert len(RECORDINGS[model].by_shape) == MOST_RECORDINGS
    count = len(RECORDINGS)
    del model, call
    assert len(RECORDINGS) == count - 1
