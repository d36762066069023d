"""Small random SD3 pipelines, built from diffusers' own classes."""

import diffusers
import numpy as np
import torch
import transformers
from helpers import WORDS, draw, randomized, seeded, tiny_vae, word_tokenizer
from hub_server import Repository

PROMPTS = ["bright left", "a bright side on the top right side"]
SD3_5 = {"qk_norm": "rms_norm", "dual_attention_layers": (0,)}
CARD = "---\nlicense: other\nlicense_name: stabilityai-ai-community\n---\n"


def clip(width, seed):
    sizes = {"hidden_size": width, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS) + 3, "max_position_embeddings": 7, "bos_token_id": 0, "eos_token_id": 1}
    config = transformers.CLIPTextConfig(**sizes, **tokens, projection_dim=width)
    tokenizer = word_tokenizer()
    tokenizer.model_max_length = 7
    return randomized(transformers.CLIPTextModelWithProjection(config), seed, std=0.5), tokenizer


def t5():
    config = transformers.T5Config(vocab_size=16, d_model=12, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    return randomized(transformers.T5EncoderModel(config), std=0.5), word_tokenizer()


def stock_pipeline(with_t5=True, **options):
    sizes = {"num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 2, "caption_projection_dim": 16}
    sizes |= {"joint_attention_dim": 12, "pooled_projection_dim": 10, "in_channels": 4, "out_channels": 4}
    transformer = diffusers.SD3Transformer2DModel(sample_size=4, pos_embed_max_size=5, **sizes, **options)
    pipe = diffusers.StableDiffusion3Pipeline(
        randomized(transformer, std=0.2),
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        tiny_vae(),
        *clip(4, seed=1),
        *clip(6, seed=2),
        *(t5() if with_t5 else (None, None)),
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def write_sd3(folder, dtype=torch.float32, **options):
    stock_pipeline(**options).to(dtype).save_pretrained(folder)
    (folder / "README.md").write_text(CARD)
    return folder


def put_on_hub(hub, name, folder):
    hub.repos[name] = Repository(private=False)
    files = [path for path in folder.rglob("*") if path.is_file()]
    hub.repos[name].commit({path.relative_to(folder).as_posix(): path.read_bytes() for path in files})
    return name


def assert_same_pictures(ours, theirs):
    """Returns them. The prompts, the noise and the sigmas are the same, and the rest is each pipeline's default."""
    call = {"latents": torch.randn(2, 4, 4, 4, generator=seeded()), "num_inference_steps": 3}
    expected = draw(theirs, PROMPTS, **call, sigmas=np.linspace(1, 1 / 3, 3))
    torch.testing.assert_close(draw(ours, PROMPTS, **call), expected, atol=1e-4, rtol=0)
    return expected
