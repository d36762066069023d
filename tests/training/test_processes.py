"""Real processes: kills, signals, several ranks and several launchers."""

import os
import random
import resource
import shutil
import signal
import time

import pytest
from accelerate.commands.launch import launch_command, launch_command_parser
from clusters import assert_same_stored
from helpers import (
    ROOT,
    assert_same_state,
    exit_codes,
    free_port,
    launch,
    start,
    start_function,
    start_ranks,
    train,
    train_words,
    wait_for,
    words,
)

from mmdit_diffusers import MMDiTPipeline

KILLS = int(os.environ.get("MMDIT_TEST_KILLS", 3))


def newest_step(folder):
    return max((int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*")), default=0)


def wait_for_a_save(run, processes, rng):
    """One part of it or another. A sharded run writes its shards, gathers the model, and then exports that."""
    parts = ["checkpoint-*"] if processes == 1 else ["shards", "gathered", "checkpoint-*"]
    pattern = f".partial-{rng.choice(parts)}"
    wait_for(lambda: any(run.glob(pattern)))


@pytest.mark.parametrize("processes", [1, 2])
def test_a_run_killed_at_arbitrary_moments_ends_bit_for_bit(processes, shapes, tmp_path):
    """Two processes are sharded, and mostly lose only one, as when a GPU fails."""
    run, log, rng, in_a_save = tmp_path / "run", tmp_path / "log", random.Random(0), 0
    flags = {"steps": 10 + 3 * KILLS, "cache_dir": tmp_path / "cache", "patch_size": 4, "shard": processes > 1}

    def begin(folder, **more):
        command = ["train", *train_words(folder, shapes, **flags, **more)]
        return start_ranks(command, log, processes) if processes > 1 else [start(command, log)]

    for kill in range(KILLS):
        before, ranks = newest_step(run), begin(run, checkpointing_steps=2)
        if kill % 3 != 1:
            wait_for(lambda: newest_step(run) > before)  # noqa: B023
        if kill % 3 == 0:
            wait_for_a_save(run, processes, rng)
        else:  # while starting or resuming, or else while publishing or training
            time.sleep(rng.uniform(0, 0.5 if kill % 3 == 1 else 0.2))
        in_a_save += any(run.glob(".partial-[csg]*"))  # now, since a first process that survives clears it away
        for victim in ranks if kill % 3 == 1 else [ranks[(kill + 1) % processes]]:
            victim.kill()
        assert -signal.SIGKILL in exit_codes(*ranks), log.read_text()
        assert newest_step(run) >= before
        for folder in [*run.glob("checkpoint-*"), *[run] * (run / "model_index.json").exists()]:
            MMDiTPipeline.from_pretrained(folder)
    print(f"{KILLS} kills of {processes} processes, {in_a_save} of them during a save")
    assert exit_codes(*begin(run), *begin(tmp_path / "unbroken")) == [0] * 2 * processes, log.read_text()
    assert_same_stored(run, tmp_path / "unbroken")
    assert in_a_save and "Resuming from" in log.read_text() and "damaged" not in log.read_text()
    assert not any(run.rglob(".partial-*"))


@pytest.mark.parametrize(("number", "shard"), [(signal.SIGINT, False), (signal.SIGTERM, True)])
def test_a_signal_to_one_rank_saves_and_stops_all_and_a_live_run_is_left_alone(number, shard, shapes, tmp_path):
    run, log = tmp_path / "run", tmp_path / "log"
    ranks = start_ranks(["train", *train_words(run, shapes, 10**6, shard=shard)], log)
    try:
        wait_for(lambda: log.exists() and "0%|" in log.read_text())
        with pytest.raises(SystemExit, match="live run"):
            train(run, shapes)
        time.sleep(0.2)
    finally:
        os.kill(ranks[1].pid, number)
    assert exit_codes(*ranks) == [128 + number] * 2, log.read_text()
    assert f"Stopped at step {newest_step(run)}." in log.read_text()


def test_two_ranks_match_one_process_and_it_can_take_their_run_over(kind, shapes, tmp_path):
    two, log = tmp_path / "two", tmp_path / "log"
    flags = kind | {"checkpointing_steps": 4, "cache_dir": tmp_path / "cache"}
    ranks = start_ranks(["train", *train_words(two, shapes, train_batch_size=4, **flags)], log)
    assert exit_codes(*ranks) == [0, 0], log.read_text()
    assert log.read_text().count("Trained 6 steps") == 1
    one = train(tmp_path / "one", shapes, train_batch_size=8, **flags)
    assert_same_state(one, two, 1e-4)
    shutil.rmtree(two / "checkpoint-6")
    assert_same_state(one, train(two, shapes, train_batch_size=8, **flags), 1e-4)


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))


def limit_the_second_ranks_file_size():
    if os.environ["RANK"] == "1":
        limit_file_size()


def test_a_full_disk_is_one_message_and_loses_nothing(shapes, tmp_path):
    run, log = train(tmp_path / "run", shapes, checkpoints_total_limit=1), tmp_path / "log"
    alone = train_words(run, shapes, 8, checkpoints_total_limit=1)
    sharded = train_words(run, shapes, 7, checkpoints_total_limit=1, train_batch_size=2, shard=True)
    assert exit_codes(start(["train", *alone], log, limit_file_size)) == [1]
    assert exit_codes(*start_ranks(["train", *sharded], log, prepare=limit_the_second_ranks_file_size)) == [1, 1]
    assert all(f"Could not save step {step}" in log.read_text() for step in (7, 8))
    assert "Traceback" not in log.read_text()
    assert newest_step(run) == 6 and not any(run.rglob(".partial-*"))
    assert newest_step(train(run, shapes, 8)) == 8


def launch_from_here(arguments, log):
    """`accelerate launch` without the seconds that its own imports take."""
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    launch_command(launch_command_parser().parse_args(list(map(str, arguments))))


def test_two_launchers_with_an_fsdp_configuration_and_no_common_disk_resume_one_model(shapes, tmp_path):
    one, log = train(tmp_path / "one", shapes, train_batch_size=8, checkpointing_steps=3), tmp_path / "log"
    shutil.rmtree(shutil.copytree(one, tmp_path / "machine0") / "checkpoint-6")
    joint = words(num_machines=2, num_processes=2, main_process_ip="127.0.0.1", main_process_port=free_port())

    def launch_machine(rank):
        flags = train_words(tmp_path / f"machine{rank}", shapes, cache_dir=tmp_path / f"cache{rank}")
        arguments = ["--use_fsdp", *joint, "--machine_rank", rank, ROOT / "train_accelerate.py", *flags]
        return start_function(launch_from_here, arguments, log)

    assert exit_codes(*map(launch_machine, range(2))) == [0, 0], log.read_text()
    assert "sharded over 1" in log.read_text() and not (tmp_path / "machine1").exists()
    assert_same_stored(one, tmp_path / "machine0", 1e-4)


def test_a_signal_to_the_launcher_saves_the_run(shapes, tmp_path):
    launcher = launch([], train_words(tmp_path, shapes, 10**6, checkpointing_steps=5, checkpoints_total_limit=1))
    try:
        wait_for(lambda: newest_step(tmp_path) or launcher.poll() is not None)
    finally:
        launcher.terminate()
    output = launcher.communicate(timeout=60)[0]
    assert f"Stopped at step {newest_step(tmp_path)}." in output


def test_a_launcher_that_would_silently_start_one_process_is_refused(shapes, tmp_path):
    launcher = launch(["--cpu", "--num_processes", 2], train_words(tmp_path, shapes))
    assert "accelerate started one" in launcher.communicate(timeout=120)[0] and launcher.returncode
