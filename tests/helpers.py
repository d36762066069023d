"""Small real parts, and ways to run the commands."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler
from PIL import Image
from safetensors.torch import load

from mmdit_diffusers import MMDiTPipeline, MMDiTTransformer2DModel
from mmdit_diffusers.cli import main

ROOT = Path(__file__).parent.parent
WORDS = ["a", "bright", "left", "right", "top", "side", "on", "the"]


def randomized(model, seed=0, std=0.1):
    """Zero initialisation would hide most of a model from a test."""
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.data = torch.randn(weight.shape, generator=generator) * std
    return model.eval()


def tiny_model(**config):
    shape = {"sample_size": 8, "patch_size": 2, "num_layers": 2, "attention_head_dim": 8}
    classes = {} if config.get("text_dim") else {"class_names": ["cat", "dog", "7"]}
    return randomized(MMDiTTransformer2DModel(**shape | classes | config))


def tiny_pipeline(scheduler=None, vae=None, text=(None, None), **config):
    pipe = MMDiTPipeline(
        tiny_model(**config), scheduler or FlowMatchEulerDiscreteScheduler(), vae, *text, num_inference_steps=4
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def tiny_vae(**config):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    options = {"block_out_channels": [8, 8], "norm_num_groups": 2, "scaling_factor": 1.5, "shift_factor": 0.25}
    return AutoencoderKL(**blocks | options | config).eval()


def seeded(*seeds):
    generators = [torch.Generator().manual_seed(seed) for seed in seeds or [0]]
    return generators if generators[1:] else generators[0]


def draw(pipe, *args, **call):
    return pipe(*args, **{"generator": seeded(), "output_type": "pt"} | call).images


def word_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["<pad>", "</s>", "<unk>", *WORDS])}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>", unk_token="<unk>")


def write_text_encoder(folder, family):
    import transformers

    torch.manual_seed(0)
    if family == "t5":
        config = transformers.T5Config(vocab_size=16, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
        model = transformers.T5ForConditionalGeneration(config)
    else:
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        text = {
            "vocab_size": 16,
            "max_position_embeddings": 12,
            "bos_token_id": 0,
            "eos_token_id": 1,
            "pad_token_id": 0,
        }
        vision = {"image_size": 8, "patch_size": 4}
        model = transformers.CLIPModel(
            transformers.CLIPConfig(text_config=sizes | text, vision_config=sizes | vision, projection_dim=8)
        )
    model.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


def write_shapes(folder, names=("left", "right"), captions=False, count=20, size=8):
    rng, half = np.random.default_rng(0), size // 2
    places = {"left": np.s_[:, :half], "right": np.s_[:, half:], "top": np.s_[:half]}
    for name in names:
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.integers(0, 60, (size, size, 3), dtype=np.uint8)
            pixels[places[name]] += 180
            Image.fromarray(pixels).save(folder / name / f"{index}.png")
            if captions:
                (folder / name / f"{index}.txt").write_text(f"bright {name}" + " side" * (index % 3))
    return folder


def left_minus_right(images):
    half = images.shape[-1] // 2
    return images[..., :half].mean((1, 2, 3)) - images[..., half:].mean((1, 2, 3))


def words(**flags):
    spelled = (
        [f"--{name}", *(value if isinstance(value, list) else [value])]
        for name, value in flags.items()
        if value is not None
    )
    return [str(word) for flag in spelled for word in flag]


def mmdit(*arguments, **flags):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        main([*map(str, arguments), *words(**flags)])
    finally:  # the command takes the process for its own
        for number, handler in handlers.items():
            signal.signal(number, handler)


def train_words(output, data, steps=6, **flags):
    quick = {"train_data_dir": data, "max_train_steps": steps, "train_batch_size": 4, "previews": False}
    return words(**{"output_dir": output, **quick, "mixed_precision": "no"} | flags)


def train(output, data, steps=6, **flags):
    mmdit("train", *train_words(output, data, steps, **flags))
    return output


def final_state(folder):
    newest = max(folder.glob("checkpoint-*"), key=lambda path: int(path.name.partition("-")[2]))
    return load((newest / "training_state.safetensors").read_bytes())


def assert_same_state(first, second, tolerance=0.0):
    torch.testing.assert_close(final_state(first), final_state(second), rtol=0, atol=tolerance)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def enter_process(log, environment, prepare):
    os.environ.update(environment)
    with Path(log).open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if prepare:
        prepare()


def child(arguments, log, environment, prepare):
    enter_process(log, environment, prepare)
    main(arguments)


def start_function(function, *arguments):
    """A real process, forked from a server that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mmdit_diffusers.cli.train", "matplotlib.figure", "pytest"])
    process = context.Process(target=function, args=arguments)
    process.start()
    return process


def start(arguments, log, prepare=None, **environment):
    return start_function(child, arguments, log, environment, prepare)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank_environments(processes, machines=1):
    each, port = processes // machines, free_port()
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": each}
    ranks = (shared | {"RANK": rank, "LOCAL_RANK": rank % each} for rank in range(processes))
    return [{name: str(value) for name, value in environment.items()} for environment in ranks]


def start_ranks(arguments, log, count=2, prepare=None):
    return [start(arguments, log, prepare, **environment) for environment in rank_environments(count)]


def exit_codes(*processes):
    for process in processes:
        process.join(180)
        process.kill()
    return [process.exitcode for process in processes]


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.002)


def launch(launcher, arguments):
    command = [
        Path(sys.executable).with_name("accelerate"),
        "launch",
        *map(str, launcher),
        ROOT / "train_accelerate.py",
        *arguments,
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
