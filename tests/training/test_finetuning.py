import json

import pytest
import torch
from helpers import draw, mmdit, tiny_pipeline, train, write_shapes
from safetensors import safe_open

from mmdit_diffusers import MMDiTPipeline

ADAPTER = "pytorch_lora_weights.safetensors"


@pytest.fixture(scope="module")
def new_data(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("new"), ["top", "right"])


@pytest.fixture(scope="module")
def adapter(trained, new_data, tmp_path_factory):
    flags = {"pretrained_model_name_or_path": trained, "rank": 4, "lora_alpha": 12, "train_batch_size": 16}
    return train(tmp_path_factory.mktemp("adapter"), new_data, 80, **flags)


def assert_top_is_bright(pipe):
    images = draw(pipe, class_labels="top", num_images_per_prompt=4)
    assert (images[:, :, :4] - images[:, :, 4:]).mean((1, 2, 3)).min() > 0.4


def test_classes_match_by_name_and_old_rows_are_kept(trained, tmp_path):
    data = write_shapes(tmp_path / "data", ["top", "right", "left"], size=16)
    (data / "left").rename(data / "another")
    train(tmp_path / "run", data, 1, pretrained_model_name_or_path=trained, learning_rate=1e-12, resolution=16)
    old, new = MMDiTPipeline.from_pretrained(trained), MMDiTPipeline.from_pretrained(tmp_path / "run")
    assert new.class_names == ["left", "right", "another", "top"] and new.image_shape == (3, 16, 16)
    torch.testing.assert_close(
        new.transformer.label_embedding.weight[[0, 1, 4]], old.transformer.label_embedding.weight
    )
    torch.testing.assert_close(
        draw(new, class_labels=[0, 1], height=8, width=8, guidance_scale=1), draw(old, guidance_scale=1)
    )


def test_fine_tuning_learns_a_new_class(trained, new_data, tmp_path):
    assert_top_is_bright(
        MMDiTPipeline.from_pretrained(
            train(tmp_path, new_data, 80, pretrained_model_name_or_path=trained, train_batch_size=16)
        )
    )


def test_only_sd3_keeps_the_precision_of_its_files(tmp_path):
    tiny_pipeline().to(torch.bfloat16).save_pretrained(tmp_path)
    assert MMDiTPipeline.from_pretrained(tmp_path, dtype="auto").transformer.dtype == torch.float32


def test_data_of_another_kind_is_refused(trained, captioned, tmp_path):
    with pytest.raises(SystemExit, match="follows classes"):
        train(tmp_path, captioned, pretrained_model_name_or_path=trained)


def test_another_caption_length_than_the_bases_is_refused(captioned, t5, tmp_path):
    base = train(tmp_path / "base", captioned, 1, text_encoder=t5, max_sequence_length=4)
    with pytest.raises(SystemExit, match="reads 4 tokens"):
        train(tmp_path / "tuned", captioned, pretrained_model_name_or_path=base, max_sequence_length=8)


def test_an_adapter_brings_its_classes_and_equals_the_merged_pipeline(trained, adapter):
    pipe = MMDiTPipeline.from_pretrained(trained)
    original = draw(pipe)
    pipe.load_lora_weights(adapter)
    assert_top_is_bright(pipe)
    torch.testing.assert_close(draw(pipe), draw(MMDiTPipeline.from_pretrained(adapter)), atol=1e-4, rtol=0)
    pipe.unload_lora_weights()
    assert pipe.class_names == ["left", "right"] and torch.equal(draw(pipe), original)
    with safe_open(adapter / ADAPTER, "pt") as file:
        metadata = json.loads(file.metadata()["lora_adapter_metadata"])
    assert (metadata["transformer.lora_alpha"], metadata["base_model"]) == (12, None)  # a local path is not recorded


def test_adapters_can_be_weighted_deleted_and_fused(trained, adapter, tmp_path):
    pipe = MMDiTPipeline.from_pretrained(trained)
    original = draw(pipe)
    pipe.load_lora_weights(adapter / ADAPTER, adapter_name="one")
    adapted = draw(pipe)
    pipe.load_lora_weights(adapter, adapter_name="two")
    pipe.set_adapters(["one", "two"], [0.25, 0.75])
    torch.testing.assert_close(draw(pipe), adapted, atol=1e-4, rtol=0)
    pipe.set_adapters("one", 0.0)
    torch.testing.assert_close(draw(pipe, class_labels=[0, 1]), original)
    pipe.delete_adapters("one")
    pipe.set_adapters("two", 1.0)
    with pytest.raises(ValueError, match="fuse_lora"):
        pipe.save_pretrained(tmp_path)
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    pipe.save_pretrained(tmp_path)
    torch.testing.assert_close(draw(MMDiTPipeline.from_pretrained(tmp_path)), adapted, atol=1e-4, rtol=0)


def test_an_adapter_that_matches_nothing_is_an_error(trained, adapter, tmp_path):
    pipe = MMDiTPipeline.from_pretrained(trained)
    for state in ({}, {"unet.attn.lora_A.weight": torch.zeros(2, 2)}):
        with pytest.raises(ValueError, match="no LoRA for this model"):
            pipe.load_lora_weights(state)
    with pytest.raises((ValueError, RuntimeError), match=r"no LoRA|size mismatch"):
        tiny_pipeline().load_lora_weights(adapter)
    mmdit("sample", trained, lora=adapter, class_labels="top", output=tmp_path / "top.png")
    assert (tmp_path / "top.png").exists()
