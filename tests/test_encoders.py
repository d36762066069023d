"""Text encoders and autoencoders give what their own libraries do."""

import diffusers
import pytest
import torch
import transformers
from helpers import draw, randomized, seeded, tiny_pipeline, train, word_tokenizer

from mmdit_diffusers import MMDiTPipeline
from mmdit_diffusers.data.captions import text_inputs
from mmdit_diffusers.errors import UserError
from mmdit_diffusers.evaluation.clip import ClipScorer
from mmdit_diffusers.pipeline_mmdit import decode_latents, encode_images
from mmdit_diffusers.pretrained import LANGUAGE_MODELS, load_text_encoder, load_vae

SIZES = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
PROMPTS = ["left", "a top side", "on a"]


def write_language_model(folder, family):
    """As many do, its tokenizer pads on the left, has no token for that, and adds none to a prompt."""
    config = transformers.AutoConfig.for_model(family, **SIZES, num_key_value_heads=1, head_dim=8, pad_token_id=0)
    model = randomized(transformers.AutoModelForCausalLM.from_config(config), std=0.3)
    model.save_pretrained(folder)
    letters = {letter: index for index, letter in enumerate(["</s>", *"Ġabdefghilnoprst"])}
    tokenizer = transformers.Qwen2Tokenizer(letters, [], unk_token="</s>", eos_token="</s>", pad_token=None)
    tokenizer.padding_side = "left"
    tokenizer.save_pretrained(folder)
    return model


def write_siglip(folder):
    vision = {"image_size": 8, "patch_size": 4} | SIZES
    config = transformers.SiglipConfig(text_config=SIZES | {"max_position_embeddings": 12}, vision_config=vision)
    model = randomized(transformers.SiglipModel(config), std=0.3)
    model.save_pretrained(folder)
    pictures = transformers.SiglipImageProcessor(size={"height": 8, "width": 8})
    transformers.SiglipProcessor(pictures, word_tokenizer()).save_pretrained(folder)
    return model


def text_pipeline(folder):
    pipe = tiny_pipeline(text=load_text_encoder(str(folder)), text_dim=16)
    pipe.register_to_config(max_sequence_length=10)
    return pipe


def assert_encodes_as(pipe, alone):
    for padded in (False, True):
        embeds, mask = text_inputs(pipe, PROMPTS, padded).values()
        for index, prompt in enumerate(PROMPTS):
            torch.testing.assert_close(embeds[index][mask[index]], alone(prompt), atol=1e-5, rtol=0)
    assert mask.shape == (3, 10)


@pytest.mark.parametrize("family", LANGUAGE_MODELS)
def test_a_language_model_gives_its_last_hidden_states_whatever_the_padding(family, tmp_path):
    model = write_language_model(tmp_path, family)
    pipe = text_pipeline(tmp_path)
    assert_encodes_as(pipe, lambda prompt: model.model(torch.tensor([pipe.tokenizer(prompt).input_ids]))[0][0])
    assert pipe.encode_prompt("")[1].tolist() == [[True]] and pipe.count_tokens([""]) == [1]


def test_siglip_sees_the_padding_that_it_was_trained_with(tmp_path):
    model = write_siglip(tmp_path)
    pipe = text_pipeline(tmp_path)

    def alone(prompt):
        ids = pipe.tokenizer(prompt, padding="max_length", max_length=12, return_tensors="pt").input_ids
        return model.text_model(ids)[0][0, : len(prompt.split()) + 1]

    assert_encodes_as(pipe, alone)


@pytest.mark.parametrize("write", [lambda folder: write_language_model(folder, "llama"), write_siglip])
def test_a_saved_pipeline_brings_its_encoder(write, tmp_path):
    write(tmp_path / "encoder")
    pipe = text_pipeline(tmp_path / "encoder")
    pipe.save_pretrained(tmp_path / "saved")
    loaded = MMDiTPipeline.from_pretrained(tmp_path / "saved")
    expected = draw(pipe, PROMPTS, guidance_scale=2)
    torch.testing.assert_close(draw(loaded, PROMPTS, guidance_scale=2), expected, atol=1e-4, rtol=0)


def test_other_models_are_refused_by_name(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"is a bert model; use one of: llama"):
        load_text_encoder(str(tmp_path))
    with pytest.raises(UserError, match="use a CLIP or SigLIP one"):
        ClipScorer(str(tmp_path), torch.device("cpu"))


def test_the_siglip_score_is_its_cosine(tmp_path):
    model = write_siglip(tmp_path)
    scorer = ClipScorer(str(tmp_path), torch.device("cpu"))
    pixels = torch.randint(256, (1, 8, 8, 3), generator=seeded(), dtype=torch.uint8)
    ids = word_tokenizer()("left", padding="max_length", max_length=12, return_tensors="pt").input_ids
    output = model(ids, pixels.permute(0, 3, 1, 2) / 127.5 - 1)
    cosine = (output.text_embeds @ output.image_embeds.T).item()
    if cosine < 0:  # which would score 0
        for weight in scorer.model.text_model.head.parameters():
            weight.neg_()
    assert scorer.score(pixels.numpy(), ["left"]) == pytest.approx(100 * abs(cosine), abs=1e-3)


def reloaded(vae, folder):
    vae.save_pretrained(folder / "vae")
    return load_vae(str(folder))


def assert_trains_with(folder, data):
    pipe = MMDiTPipeline.from_pretrained(train(folder / "run", data, 1, vae=folder, resolution=[10, 8]))
    assert draw(pipe, image=torch.zeros(3, 10, 8), num_inference_steps=1).shape == (2, 3, 10, 8)


def test_flux2_latents_have_its_own_statistics(shapes, tmp_path):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKLFlux2(**blocks, block_out_channels=[8, 8], norm_num_groups=2, latent_channels=3)
    vae.bn.running_mean.normal_()
    vae.bn.running_var.uniform_(0.5, 4)
    vae = reloaded(vae, tmp_path)
    images = torch.randn(2, 3, 8, 12)
    code = vae.encode(images).latent_dist.mode()
    patched = diffusers.Flux2Pipeline._patchify_latents
    latents = encode_images(vae, images)
    torch.testing.assert_close(patched(latents), vae.bn(patched(code)))
    torch.testing.assert_close(decode_latents(vae, latents), vae.decode(code).sample, atol=1e-5, rtol=0)
    assert_trains_with(tmp_path, shapes)


def test_qwen_image_latents_have_its_own_statistics(shapes, tmp_path):
    mean, std = torch.tensor([[0.5, -1.0], [2.0, 3.0]])
    torch.manual_seed(0)
    sizes = {"base_dim": 4, "z_dim": 2, "dim_mult": [1, 2], "num_res_blocks": 1, "temperal_downsample": [True]}
    vae = diffusers.AutoencoderKLQwenImage(**sizes, latents_mean=mean.tolist(), latents_std=std.tolist())
    vae = reloaded(vae, tmp_path)
    images = torch.randn(2, 3, 8, 12)
    code = vae.encode(images[:, :, None]).latent_dist.mode()
    latents = encode_images(vae, images)
    torch.testing.assert_close(latents, (code[:, :, 0] - mean[:, None, None]) / std[:, None, None])
    torch.testing.assert_close(decode_latents(vae, latents), vae.decode(code).sample[:, :, 0], atol=1e-5, rtol=0)
    assert_trains_with(tmp_path, shapes)
