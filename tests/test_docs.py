"""Runs the `sh` and `python` blocks of the manual, with tiny budgets and small stand-ins on the loopback Hub."""

import re
import shlex

import pytest
import transformers
from helpers import ROOT, mmdit, tiny_vae, train, write_shapes
from hub_server import Repository
from sd3_parts import put_on_hub, write_sd3

from mmdit_diffusers.cli.dispatch import parse
from mmdit_diffusers.sd3 import loading as sd3

PAGES = [ROOT / "README.md", ROOT / "model_card.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.S)


@pytest.fixture
def project(tmp_path, monkeypatch, hub, t5, captioned):
    monkeypatch.chdir(tmp_path)
    write_shapes(tmp_path / "photos")
    (tmp_path / "photos" / "left").rename(tmp_path / "photos" / "cat")
    (tmp_path / "photos" / "right").rename(tmp_path / "photos" / "dog")
    (tmp_path / "captioned").symlink_to(captioned)
    (tmp_path / "pretrained").symlink_to(ROOT / "pretrained")
    tiny_vae().save_pretrained(tmp_path / "vae")
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, patch_size=56)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "dino")
    stand_ins = {
        "google-t5/t5-small": t5,
        "stabilityai/sd-vae-ft-mse": tmp_path / "vae",
        "facebook/dinov2-small": tmp_path / "dino",
    }
    for name, folder in stand_ins.items():
        hub.repos[name] = Repository(private=False)
        hub.repos[name].commit({path.name: path.read_bytes() for path in folder.iterdir()})
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_commands_and_snippets_run(page, project, monkeypatch, hub):
    if page.name == "fine-tuning.md":
        put_on_hub(hub, "stabilityai/stable-diffusion-3.5-medium", write_sd3(project / "sd3"))
        monkeypatch.setitem(sd3.DEFAULTS, "num_inference_steps", 2)
    if page.name == "evaluation.md":
        train(project / "runs" / "photos", project / "photos")
    if page.name == "model_card.md":
        monkeypatch.chdir(ROOT)
    scope, before = {}, set(project.rglob("*"))
    for language, text in blocks(page):
        if language == "python":
            exec(re.sub(r"max_train_minutes=\d+", "max_train_steps=2, train_batch_size=4", text), scope)
            continue
        text = re.sub(r"--max_train_minutes \d+", "--max_train_steps 2 --train_batch_size 4 --previews false", text)
        text = text.replace("accelerate launch train_accelerate.py", "mmdit train").replace("2000", "16")
        for line in text.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            assert program == "mmdit"
            if arguments[0] == "demo":  # which would serve for ever
                parse("demo", arguments[1:])
            else:
                mmdit(*arguments)
    assert scope.get("images") or set(project.rglob("*")) > before


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
