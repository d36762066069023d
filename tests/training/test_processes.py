"""Real processes: kills, signals, several ranks and several launchers."""

import os
import random
import resource
import shutil
import signal
import time

import pytest
from helpers import assert_same_state, exit_codes, free_port, launch, start, start_ranks, train, train_words, wait_for

from mmdit_diffusers import MMDiTPipeline

KILLS = int(os.environ.get("MMDIT_TEST_KILLS", 6))


def newest_step(folder):
    return max((int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*")), default=0)


def test_a_run_killed_at_arbitrary_moments_ends_bit_for_bit(shapes, tmp_path):
    run, log, rng, in_a_save = tmp_path / "run", tmp_path / "log", random.Random(0), 0
    flags = {"steps": 20 * KILLS, "checkpointing_steps": 3, "mixed_precision": "bf16", "cache_dir": tmp_path / "cache"}
    for kill in range(KILLS):
        before, process = newest_step(run), start(["train", *train_words(run, shapes, **flags)], log)
        if kill % 3 == 0:  # while starting, caching or resuming
            time.sleep(rng.uniform(0, 0.25))
        else:
            wait_for(lambda: newest_step(run) > before)  # noqa: B023
            if kill % 3 == 1:
                wait_for(lambda: any(run.glob(f".partial-checkpoint-{newest_step(run) + 3}")))
            else:
                time.sleep(rng.uniform(0, 0.1))
        process.kill()
        assert exit_codes(process) == [-signal.SIGKILL], log.read_text()
        in_a_save += any(run.rglob(".partial-*"))
        assert newest_step(run) >= before
        for folder in [*run.glob("checkpoint-*"), *[run] * (run / "model_index.json").exists()]:
            MMDiTPipeline.from_pretrained(folder)
    print(f"{KILLS} kills, {in_a_save} of them during a save")
    train(run, shapes, **flags)
    assert_same_state(run, train(tmp_path / "unbroken", shapes, **flags | {"checkpointing_steps": None}))
    assert in_a_save and "Resuming from" in log.read_text() and "damaged" not in log.read_text()
    assert not any(run.rglob(".partial-*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_one_rank_saves_and_stops_all_and_a_live_run_is_left_alone(number, shapes, tmp_path):
    run, log = tmp_path / "run", tmp_path / "log"
    ranks = start_ranks(["train", *train_words(run, shapes, 10**6)], log)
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


def test_a_full_disk_is_one_message_and_loses_nothing(shapes, tmp_path):
    run, log = train(tmp_path / "run", shapes, checkpoints_total_limit=1), tmp_path / "log"
    assert exit_codes(
        start(["train", *train_words(run, shapes, 8, checkpoints_total_limit=1)], log, limit_file_size)
    ) == [1]
    assert "Could not save step 8" in log.read_text() and "Traceback" not in log.read_text()
    assert newest_step(run) == 6 and not any(run.rglob(".partial-*"))
    assert newest_step(train(run, shapes, 8)) == 8


def test_two_launchers_without_a_common_disk_resume_and_train_one_model(shapes, tmp_path):
    one = train(tmp_path / "one", shapes, train_batch_size=8, checkpointing_steps=3)
    shutil.rmtree(shutil.copytree(one, tmp_path / "machine0") / "checkpoint-6")
    joint = [
        "--multi_gpu",
        "--num_machines",
        2,
        "--num_processes",
        2,
        "--main_process_ip",
        "127.0.0.1",
        "--main_process_port",
        free_port(),
    ]
    launchers = [
        launch(
            [*joint, "--machine_rank", rank],
            train_words(tmp_path / f"machine{rank}", shapes, cache_dir=tmp_path / f"cache{rank}"),
        )
        for rank in range(2)
    ]
    outputs = [launcher.communicate(timeout=180)[0] for launcher in launchers]
    assert [launcher.returncode for launcher in launchers] == [0, 0], outputs
    assert not (tmp_path / "machine1").exists()
    assert_same_state(one, tmp_path / "machine0", 1e-4)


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
