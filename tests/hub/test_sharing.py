import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from diffusers import AutoencoderKL, DiffusionPipeline
from helpers import draw, mmdit, snapshot, tiny_pipeline, tiny_vae, train
from hub_server import READ_TOKEN, WRITE_TOKEN, Repository
from huggingface_hub import ModelCard, snapshot_download
from markdown_it import MarkdownIt
from safetensors.torch import load_file, save_file

from mmdit_diffusers import MMDiTPipeline, MMDiTTransformer2DModel
from mmdit_diffusers.pretrained import load_text_encoder

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
PIPELINE_FILES = {"model_index.json", "pipeline_mmdit.py", "README.md", "scheduler/scheduler_config.json", WEIGHTS}
PIPELINE_FILES |= {"transformer/config.json", "transformer/modeling_mmdit.py"}
PIPELINE_FILES |= {name.replace("transformer/", "guide/") for name in PIPELINE_FILES}


def run_snippet(card):
    scope = {}
    exec(re.search(r"```python\n(.*?)```", card, re.S)[1], scope)
    return scope


def test_every_kind_goes_up_clean_and_loads_by_both_routes(kind, shapes, tmp_path, hub, repo, capfd):
    train(
        tmp_path, shapes, 4, **kind, push_to_hub=True, hub_model_id=repo, hub_token=WRITE_TOKEN, report_to="tensorboard"
    )
    files = hub.repos[repo].files
    assert hub.repos[repo].private
    for content in [*files.values(), *snapshot(tmp_path).values(), "".join(capfd.readouterr()).encode()]:
        assert WRITE_TOKEN.encode() not in content
    assert [name for name, content in files.items() if str(tmp_path.parent).encode() in content] == []
    scope = run_snippet(files["README.md"].decode())
    if kind.get("objective") == "vae":
        assert scope["vae"].config.scaling_factor == AutoencoderKL.from_pretrained(tmp_path).config.scaling_factor
        return
    assert scope["images"][0].size == (8, 8) and type(scope["pipe"]).__module__.startswith("diffusers_modules")
    call = (
        {"prompt": "left"}
        if "text_encoder" in kind
        else {"image": torch.rand(3, 4, 4)}
        if "upsample_from" in kind
        else {}
    )
    expected = draw(MMDiTPipeline.from_pretrained(tmp_path), **call)
    assert torch.equal(draw(MMDiTPipeline.from_pretrained(repo), **call), expected)
    assert torch.equal(draw(scope["pipe"], **call), expected)


def test_checkpoints_are_pushed_and_only_the_allow_list_goes_up(shapes, tmp_path, hub, repo):
    (tmp_path / "train.log").write_text("private")
    train(tmp_path, shapes, push_to_hub=True, hub_model_id=repo, checkpointing_steps=3, previews=True)
    _, *commits = hub.repos[repo].commits.values()
    assert [set(files) for files in commits] == [PIPELINE_FILES | {"samples.png", "loss.png"}] * 2
    assert [files[WEIGHTS] for files in commits] == [
        (tmp_path / at / WEIGHTS).read_bytes() for at in ("checkpoint-3", "")
    ]
    first = MMDiTPipeline.from_pretrained(repo, revision=list(hub.repos[repo].commits)[1])
    assert torch.equal(draw(first), draw(MMDiTPipeline.from_pretrained(tmp_path / "checkpoint-3")))
    assert MMDiTTransformer2DModel.from_pretrained(repo, subfolder="transformer").config.class_names == [
        "left",
        "right",
    ]


FRESH_PROCESS = """
import sys, torch
from safetensors.torch import save_file
from diffusers import DiffusionPipeline
def draw(pipe): return pipe(generator=torch.Generator().manual_seed(0), output_type="pt").images.contiguous()
sys.modules["mmdit_diffusers"] = None  # as if it were not installed
images = {"remote": draw(DiffusionPipeline.from_pretrained(sys.argv[1], trust_remote_code=True))}
del sys.modules["mmdit_diffusers"]
from mmdit_diffusers import MMDiTPipeline
save_file(images | {"installed": draw(MMDiTPipeline.from_pretrained(sys.argv[1]))}, "images.safetensors")
"""


def test_a_fresh_process_loads_by_both_routes_and_the_cache_serves_offline(trained, tmp_path, hub, repo, monkeypatch):
    mmdit("push", trained, repo)
    subprocess.run([sys.executable, "-c", FRESH_PROCESS, repo], cwd=tmp_path, check=True)
    expected = draw(MMDiTPipeline.from_pretrained(trained))
    torch.testing.assert_close(load_file(tmp_path / "images.safetensors"), {"remote": expected, "installed": expected})
    snapshot_download(repo)
    hub.requests.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert torch.equal(draw(MMDiTPipeline.from_pretrained(repo)), expected)
    # Given an id, diffusers asks the Hub for the commit of any remote code, even when offline.
    assert torch.equal(
        draw(DiffusionPipeline.from_pretrained(snapshot_download(repo), trust_remote_code=True)), expected
    )
    assert hub.requests == []


def test_the_installed_route_never_runs_code_from_the_repo(tmp_path, hub, repo):
    tiny_pipeline().save_pretrained(tmp_path)
    for path in tmp_path.rglob("*.py"):
        path.write_text("raise RuntimeError('planted')\n")
    mmdit("push", tmp_path, repo)
    for source in (tmp_path, repo):
        assert draw(MMDiTPipeline.from_pretrained(source, trust_remote_code=True)).shape == (3, 3, 8, 8)
        with pytest.raises(RuntimeError, match="planted"):
            DiffusionPipeline.from_pretrained(str(source), trust_remote_code=True)
    index = json.loads((tmp_path / "model_index.json").read_text())
    for name, kind in [
        ("scheduler", "planted.Scheduler"),
        ("vae", "diffusers.DiffusionPipeline"),
        ("tokenizer", "transformers.AutoTokenizer"),
    ]:
        (tmp_path / "model_index.json").write_text(json.dumps(index | {name: kind.split(".")}))
        with pytest.raises(ValueError, match="could run code"):
            MMDiTPipeline.from_pretrained(tmp_path)


def drop_a_weight(path):
    save_file(dict(list(load_file(path).items())[1:]), path.with_name("new"), {"format": "pt"})
    path.with_name("new").replace(path)


def pickle_instead(path):
    torch.save(load_file(path), path.with_name("pytorch_model.bin" if path.stem == "model" else f"{path.stem}.bin"))
    path.unlink()


def change_a_shape(path):
    weights = {name: value.clone() for name, value in load_file(path).items()}
    save_file(weights | {min(weights): torch.zeros(3, 1, 1)}, path, {"format": "pt"})


@pytest.mark.parametrize("part", ["transformer", "vae", "text_encoder"])
@pytest.mark.parametrize(
    "damage", [drop_a_weight, pickle_instead, change_a_shape, lambda path: path.write_bytes(path.read_bytes()[:-50])]
)
def test_damaged_weights_are_an_error(part, damage, t5, tmp_path):
    tiny_pipeline(None, tiny_vae(), load_text_encoder(str(t5)), text_dim=16, in_channels=4).save_pretrained(tmp_path)
    damage(next((tmp_path / part).glob("*.safetensors")))
    with pytest.raises((ValueError, OSError), match=f"{part}|expected shape"):
        MMDiTPipeline.from_pretrained(tmp_path)


@pytest.mark.parametrize("file", ["model_index.json", "transformer/config.json"])
def test_a_newer_format_is_an_error(file, tmp_path):
    tiny_pipeline().save_pretrained(tmp_path)
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match="format 99"):
        MMDiTPipeline.from_pretrained(tmp_path)


def test_a_pipeline_can_be_saved_over_the_folder_it_came_from(trained, tmp_path):
    pipe = MMDiTPipeline.from_pretrained(shutil.copytree(trained, tmp_path / "copy"))
    expected = draw(pipe)
    pipe.save_pretrained(tmp_path / "copy")
    assert torch.equal(draw(pipe), expected) and torch.equal(
        draw(MMDiTPipeline.from_pretrained(tmp_path / "copy")), expected
    )


def test_a_public_repo_needs_asking_for(trained, shapes, tmp_path, hub, repo):
    hub.repos[repo] = Repository(private=False)
    pipe = MMDiTPipeline.from_pretrained(trained)
    with pytest.raises(ValueError, match="is public"):
        pipe.push_to_hub(repo)
    with pytest.raises(ValueError, match="is public"):
        pipe.save_pretrained(tmp_path / "saved", push_to_hub=True, repo_id=repo)
    with pytest.raises(SystemExit, match="--hub_public"):
        train(tmp_path / "run", shapes, push_to_hub=True, hub_model_id=repo)
    assert not hub.repos[repo].files and not any(tmp_path.glob("run/checkpoint-*"))
    pipe.push_to_hub(repo, private=False)
    assert set(hub.repos[repo].files) == PIPELINE_FILES | {"samples.png", "loss.png"}
    mmdit("push", trained, f"{repo}_new", hub_public=True)
    assert not hub.repos[f"{repo}_new"].private


@pytest.mark.parametrize(
    ("token", "message"), [(None, "needs a login"), ("hf_wrong", "401"), (READ_TOKEN, "403.*no write access")]
)
def test_access_is_checked_before_the_first_step(token, message, shapes, tmp_path, hub, repo, monkeypatch):
    hub.repos[repo] = Repository(private=True)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(SystemExit, match=message):
        train(tmp_path, shapes, push_to_hub=True, hub_model_id=repo, hub_token=token)
    assert not any(tmp_path.glob("checkpoint-*"))


def test_passing_faults_are_retried(trained, hub, repo):
    hub.faults |= {"/repos/create": [503, "drop"], "/commit/": [429, 503, "drop"]}
    mmdit("push", trained, repo)
    assert WEIGHTS in hub.repos[repo].files and not any(hub.faults.values())


@pytest.mark.parametrize("fault", [401, 503, "drop"])
def test_failed_pushes_do_not_end_training_and_the_command_finishes_them(fault, shapes, tmp_path, hub, repo):
    hub.faults["/commit/"] = [fault] * 100
    with pytest.raises(SystemExit, match="To finish the push") as failure:
        train(tmp_path / "my run", shapes, push_to_hub=True, hub_model_id=repo, checkpointing_steps=2)
    hub.faults.clear()
    mmdit(*shlex.split(str(failure.value).rpartition("run: ")[2])[1:])
    assert hub.repos[repo].files[WEIGHTS] == (tmp_path / "my run" / "checkpoint-6" / WEIGHTS).read_bytes()


def test_a_slow_push_does_not_stall_training(shapes, tmp_path, hub, repo):
    hub.faults["/commit/"] = [lambda: (tmp_path / "checkpoint-8").exists()]  # held until training has ended
    train(tmp_path, shapes, 8, push_to_hub=True, hub_model_id=repo, checkpointing_steps=2, checkpoints_total_limit=9)
    assert len(hub.repos[repo].commits) == 3


def test_the_card_is_valid_and_names_stay_text(tmp_path, monkeypatch):
    names = [
        "<script>x</script>",
        "[a](http://b.c) *d*",
        "```\n# no\n---",
        "{{ 7 * 7 }}",
        "a|b_c",
        "yes: \"'",
        "www.d.org",
    ]
    tiny_pipeline(class_names=names).save_pretrained(tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.library_name, card.data.pipeline_tag) == ("diffusers", "unconditional-image-generation")
    [line] = [token for token in MarkdownIt().parse(card.text) if token.content.startswith("By id")]
    assert [(part.type, part.content) for part in line.children] == [
        ("text", f"By id, from 0: {' '.join(', '.join(names).split())}.")
    ]
    monkeypatch.chdir(tmp_path)
    assert len(run_snippet(card.content)["images"]) == 4


def test_an_edited_card_is_never_overwritten(shapes, tmp_path, hub, repo):
    card = train(tmp_path, shapes) / "README.md"
    assert "| Steps | 6 |" in card.read_text()
    mmdit("push", tmp_path, repo)
    hub.repos[repo].commit({"README.md": (theirs := hub.repos[repo].files["README.md"] + b"Edited on the Hub")})
    mmdit("push", tmp_path, repo)
    assert hub.repos[repo].files["README.md"] == theirs

    card.write_text(mine := card.read_text().replace("# MMDiT", "# Mine"))
    train(tmp_path, shapes, 8)
    MMDiTPipeline.from_pretrained(tmp_path).push_to_hub(f"{repo}_new")
    assert card.read_text() == hub.repos[f"{repo}_new"].files["README.md"].decode() == mine


def test_a_base_model_is_recorded_by_its_id(trained, shapes, tmp_path, hub, repo):
    mmdit("push", trained, repo)
    train(
        tmp_path,
        shapes,
        pretrained_model_name_or_path=repo,
        rank=2,
        push_to_hub=True,
        hub_model_id=f"{repo}_lora",
        license="mit",
    )
    data = ModelCard(hub.repos[f"{repo}_lora"].files["README.md"].decode()).data
    assert (data.base_model, data.license, "lora" in data.tags) == (repo, "mit", True)
    pipe = DiffusionPipeline.from_pretrained(repo, trust_remote_code=True)
    pipe.load_lora_weights(f"{repo}_lora")
    torch.testing.assert_close(draw(pipe), draw(MMDiTPipeline.from_pretrained(tmp_path)), atol=1e-4, rtol=0)
