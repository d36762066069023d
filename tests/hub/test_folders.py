"""What a saved folder holds, and what of it reaches the Hub."""

import ast
import json

import pytest
import torch
from diffusers import DiffusionPipeline
from helpers import draw, mmdit, snapshot, tiny_pipeline, tiny_vae
from huggingface_hub import ModelCard
from saved import WEIGHTS, change_record, evaluate, save

from mmdit_diffusers import MMDiTPipeline
from mmdit_diffusers.pretrained import load_text_encoder

HALF_WEIGHTS = WEIGHTS.replace(".safetensors", ".fp16.safetensors")


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in snapshot(folder)}


def text_pipeline(t5):
    return tiny_pipeline(None, tiny_vae(), load_text_encoder(str(t5)), text_dim=16, in_channels=4)


def test_only_files_that_the_product_wrote_go_up(tmp_path, hub, repo):
    ours = names_in(save(tmp_path))
    (tmp_path / "vae").mkdir()
    for name in ("config.json", "vae/config.json", "transformer/my_model_backup.safetensors", "evaluation.json"):
        (tmp_path / name).write_text('{"password": "private"}')
    mmdit("push", tmp_path, repo)
    assert set(hub.repos[repo].files) == ours


def test_an_upsamplers_folder_shares_no_samples(tmp_path, hub, repo):
    tiny_pipeline(upsample_from=[4, 4]).save_pretrained(tmp_path)
    (tmp_path / "samples.png").write_bytes(b"someone's enlarged photo")
    mmdit("push", tmp_path, repo)
    files = hub.repos[repo].files
    assert "samples.png" not in files and b"samples.png" not in files["README.md"]


def test_the_repos_generated_files_mirror_the_folder(t5, tmp_path, hub, repo):
    text_pipeline(t5).save_pretrained(tmp_path / "first")
    (evaluate(tmp_path / "first", 0.0) / "samples.png").write_bytes(b"picture")
    mmdit("push", tmp_path / "first", repo)
    assert set(hub.repos[repo].files) == names_in(tmp_path / "first")
    theirs = {".gitattributes": b"", "LICENSE": b"terms", "config.json": b"{}", "transformer/notes.md": b"notes"}
    hub.repos[repo].commit(theirs)
    mmdit("push", save(tmp_path / "second"), repo)
    assert set(hub.repos[repo].files) == names_in(tmp_path / "second") | set(theirs)


def test_a_stored_caption_reaches_no_card_and_no_repo(t5, tmp_path, hub, repo):
    text_pipeline(t5).save_pretrained(tmp_path / "old")
    change_record(tmp_path / "old", prompt="Jane Doe at home")
    mmdit("push", tmp_path / "old", repo)
    MMDiTPipeline.from_pretrained(tmp_path / "old").push_to_hub(repo)
    DiffusionPipeline.from_pretrained(str(tmp_path / "old"), trust_remote_code=True).push_to_hub(repo)
    history = [data for files in hub.repos[repo].commits.values() for data in files.values()]
    assert len(hub.repos[repo].commits) == 4 and not any(b"Jane" in data for data in history)
    change_record(tmp_path / "old", example_prompt="a red door")
    mmdit("push", tmp_path / "old", f"{repo}_new")
    assert b"pipe('a red door')" in hub.repos[f"{repo}_new"].files["README.md"]


@pytest.mark.parametrize(("data", "expected"), [("local data f397f935", "local-data-f397f935"), ("me/Set_1",) * 2])
def test_evaluated_data_has_a_valid_id(data, expected, tmp_path, hub, repo):
    mmdit("push", evaluate(save(tmp_path), 0.0, data), repo)
    [result] = ModelCard(hub.repos[repo].files["README.md"].decode()).data.eval_results
    assert (result.dataset_type, result.dataset_name) == (expected, data)


def test_a_variant_is_a_second_set_of_weights(t5, tmp_path, hub, repo):
    pipe = text_pipeline(t5)
    expected = draw(pipe, "left")
    pipe.save_pretrained(tmp_path)
    pipe.push_to_hub(repo)
    (tmp_path / "samples.png").write_bytes(b"picture")
    pipe.to(torch.float16).save_pretrained(tmp_path, variant="fp16")
    pipe.push_to_hub(repo, variant="fp16")
    assert {WEIGHTS, HALF_WEIGHTS, "samples.png"} <= names_in(tmp_path)
    for source in (tmp_path, repo):
        full = MMDiTPipeline.from_pretrained(source)
        assert {full.transformer.dtype, full.vae.dtype, full.text_encoder.dtype} == {torch.float32}
        torch.testing.assert_close(draw(full, "left"), expected)
        half = MMDiTPipeline.from_pretrained(source, variant="fp16", dtype=torch.float16)
        assert torch.equal(half.transformer.output.weight, pipe.transformer.output.weight)


def test_a_folder_with_only_a_variant_can_be_pushed(tmp_path, hub, repo):
    tiny_pipeline().to(torch.float16).save_pretrained(tmp_path, variant="fp16")
    mmdit("push", tmp_path, repo)
    assert HALF_WEIGHTS in hub.repos[repo].files


def test_other_weights_are_no_variant(tmp_path):
    before = snapshot(save(tmp_path, shift=1))
    with pytest.raises(ValueError, match="no variant"):
        tiny_pipeline().save_pretrained(tmp_path, variant="fp16")
    assert snapshot(tmp_path) == before


def test_nothing_of_a_replaced_pipeline_is_left(t5, tmp_path):
    old, folder = text_pipeline(t5), tmp_path / "both"
    old.save_pretrained(folder, max_shard_size="20KB")
    old.save_pretrained(folder, variant="fp16")
    for name in ("samples.png", "loss.png", "pytorch_lora_weights.safetensors", "notes.txt"):
        (folder / name).write_text("old")
    save(evaluate(folder, 0.0))
    assert names_in(folder) == names_in(save(tmp_path / "new")) | {"notes.txt"}
    assert (folder / "README.md").read_text() == (tmp_path / "new" / "README.md").read_text()


@pytest.mark.parametrize("edited", [False, True])
def test_the_shipped_class_removes_a_replaced_pipelines_card_unless_it_was_edited(edited, tmp_path):
    card = save(tmp_path / "old", shift=1) / "README.md"
    if edited:
        card.write_text("# Mine")
    DiffusionPipeline.from_pretrained(str(save(tmp_path / "new")), trust_remote_code=True).save_pretrained(card.parent)
    assert card.exists() == edited


def test_old_shards_do_not_shadow_the_same_weights_in_one_file(tmp_path):
    pipe = tiny_pipeline(None, tiny_vae(), in_channels=4)
    pipe.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(names_in(tmp_path / "vae")) > 3
    pipe.save_pretrained(tmp_path)
    assert names_in(tmp_path / "vae") == {"config.json", "diffusion_pytorch_model.safetensors"}


def test_pictures_follow_a_pipeline_only_while_its_weights_are_the_same(tmp_path):
    (save(tmp_path / "source") / "samples.png").write_bytes(b"picture")
    pipe = MMDiTPipeline.from_pretrained(tmp_path / "source")
    pipe.to(torch.bfloat16).save_pretrained(tmp_path / "rounded")
    pipe.transformer.output.bias.data += 1
    pipe.save_pretrained(tmp_path / "changed")
    assert "samples.png" in names_in(tmp_path / "rounded") - names_in(tmp_path / "changed")


def test_no_local_path_is_stored(tmp_path):
    MMDiTPipeline.from_pretrained(save(tmp_path / "first")).save_pretrained(tmp_path / "second")
    assert "_name_or_path" not in json.loads((tmp_path / "second" / "model_index.json").read_text())


def test_the_shipped_files_import_public_names_only(tmp_path):
    sources = list(save(tmp_path).rglob("*.py"))
    imported = []
    for node in (node for path in sources for node in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported += [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
            assert not getattr(node, "level", 0)
    assert len(sources) == 2 and [name for name in imported if "._" in name or "mmdit" in name] == []
