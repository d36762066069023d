"""Several real processes that pose as machines, and reading what they saved."""

import json

import torch
from helpers import enter_process, exit_codes, rank_environments, start_function
from safetensors import safe_open

import mmdit_diffusers

QUICK = {"max_train_steps": 6, "previews": False, "mixed_precision": "no"}


def take_part(runs, environment, log, prepare):
    enter_process(log, environment, prepare)
    is_first_machine = environment["RANK"] == environment["LOCAL_RANK"]
    for flags in runs:
        no_common_disk = {} if is_first_machine else {"output_dir": log.parent / "other-machine"}
        mmdit_diffusers.train(**QUICK | flags | no_common_disk)


def train_together(runs, processes, log, machines=1, prepare=None):
    """One after the other in the same processes, each a dict of flags. Returns what they printed."""
    environments = rank_environments(processes, machines)
    ranks = [start_function(take_part, runs, environment, log, prepare) for environment in environments]
    assert exit_codes(*ranks) == [0] * processes, log.read_text()[-3000:]
    assert not (log.parent / "other-machine").exists()
    return log.read_text()


def stored_state(folder):
    """Of the newest checkpoint, whole, read without the product's code."""
    newest = max(folder.glob("checkpoint-*"), key=lambda path: int(path.name.partition("-")[2]))
    pieces = {}
    for path in [*newest.glob("training_state.safetensors"), *newest.glob("training_state/*")]:
        with safe_open(path, "pt") as file:
            places = json.loads((file.metadata() or {}).get("DCP_SHARDING_INFO", "{}"))
            for name in file.offset_keys():
                offsets = places[name]["saved_offsets"] if places else []
                pieces.setdefault(name, []).append((offsets, file.get_tensor(name).clone()))
    in_order = {name: [rows for _, rows in sorted(found, key=lambda piece: piece[0])] for name, found in pieces.items()}
    return {name: torch.cat(rows) if rows[1:] else rows[0] for name, rows in in_order.items()}


def assert_same_stored(first, second, tolerance=0.0):
    torch.testing.assert_close(stored_state(first), stored_state(second), rtol=0, atol=tolerance)
