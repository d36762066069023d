"""A model that copies its training images becomes public by no route, unless its owner says so."""

import pytest
import torch
from diffusers import DiffusionPipeline
from helpers import mmdit
from hub_server import Repository
from saved import WEIGHTS, evaluate, measured, save

from mmdit_diffusers import MMDiTPipeline

REFUSALS = (ValueError, SystemExit)


def shipped(folder):
    return DiffusionPipeline.from_pretrained(str(folder), trust_remote_code=True)


def by_command(folder, repo, private=None, **allow):
    mmdit("push", folder, repo, hub_public=private is False, **allow)


def by_pushing(load):
    return lambda folder, repo, **options: load(folder).push_to_hub(repo, **options)


def by_saving(load):
    def route(folder, repo, **options):
        load(folder).save_pretrained(folder.with_name("again"), push_to_hub=True, repo_id=repo, **options)

    return route


ROUTES = {
    "command": by_command,
    "installed push": by_pushing(MMDiTPipeline.from_pretrained),
    "installed save": by_saving(MMDiTPipeline.from_pretrained),
    "shipped push": by_pushing(shipped),
    "shipped save": by_saving(shipped),
}
every_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


@every_route
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder: save(folder, copies=measured(0.5)), "50.0% of this model's samples are copies"),
        (lambda folder: save(folder, copies=measured(None)), "without a check.*mmdit evaluate"),
        (lambda folder: evaluate(save(folder), 0.25), "25.0%"),
        (lambda folder: evaluate(save(folder, copies=measured(0.0)), 0.25), "25.0%"),
        (lambda folder: evaluate(save(folder, copies=measured(0.5)), 0.0), "50.0%"),
    ],
    ids=["copies", "unmeasured", "older", "evaluation is worse", "evaluation is better"],
)
def test_it_is_refused_before_a_repo_is_made(route, make, message, tmp_path, hub, repo):
    folder = make(tmp_path / "model")
    with pytest.raises(REFUSALS, match=f"{message}.*--allow_copies"):
        route(folder, repo, private=False)
    assert repo not in hub.repos


@every_route
def test_a_private_repo_or_asking_is_enough_and_an_existing_public_repo_is_not(route, tmp_path, hub, repo):
    folder = save(tmp_path / "model", copies=measured(0.5))
    route(folder, f"{repo}_own")
    assert hub.repos[f"{repo}_own"].private and WEIGHTS in hub.repos[f"{repo}_own"].files
    hub.repos[repo] = Repository(private=False)
    with pytest.raises(REFUSALS, match="is public"):
        route(folder, repo)
    assert not hub.repos[repo].files
    route(folder, repo, private=False, allow_copies=True)
    assert WEIGHTS in hub.repos[repo].files


@every_route
@pytest.mark.parametrize(
    "make",
    [
        save,
        lambda folder: save(folder, copies=measured(0.02)),
        lambda folder: evaluate(save(folder, copies=measured(None)), 0.0),
    ],
    ids=["older", "at the limit", "evaluated since"],
)
def test_other_models_are_published(route, make, tmp_path, hub, repo):
    route(make(tmp_path / "model"), repo, private=False)
    assert not hub.repos[repo].private and WEIGHTS in hub.repos[repo].files


@pytest.mark.parametrize("load", [MMDiTPipeline.from_pretrained, shipped])
@pytest.mark.parametrize("target", ["model", "other"])
def test_an_evaluation_outlasts_another_dtype(load, target, tmp_path, hub, repo):
    folder = save(tmp_path / "model")
    (folder / "samples.png").write_bytes(b"shows training images")
    pipe = load(evaluate(folder, 0.25))
    pipe.to(torch.bfloat16).save_pretrained(tmp_path / target)
    with pytest.raises(SystemExit, match=r"25\.0%"):
        mmdit("push", tmp_path / target, repo, hub_public=True)
    mmdit("push", tmp_path / target, repo)
    assert "samples.png" not in hub.repos[repo].files


def test_an_evaluation_follows_the_model_through_a_private_repo(tmp_path, hub, repo):
    mmdit("push", evaluate(save(tmp_path), 0.25), repo)
    with pytest.raises(ValueError, match=r"25\.0%"):
        shipped(repo).push_to_hub(f"{repo}_public", private=False)


def test_a_good_evaluation_does_not_vouch_for_other_weights(tmp_path, repo):
    pipe = MMDiTPipeline.from_pretrained(evaluate(save(tmp_path, copies=measured(None)), 0.0))
    pipe.transformer.output.bias.data += 1
    with pytest.raises(ValueError, match="without a check"):
        pipe.push_to_hub(repo, private=False)


@pytest.mark.parametrize(
    ("training", "text"),
    [({"copies": measured(0.125)}, "Copies of training images: 12.5% of 64 samples."), ({}, "has not been checked")],
)
def test_the_card_states_the_share(training, text, tmp_path):
    assert text in (save(tmp_path, **training) / "README.md").read_text()
