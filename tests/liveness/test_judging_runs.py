"""The verdict on heartbeats that other machines wrote, and the commands that give it."""

import json
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_heartbeats import place, write_beat
from support import ROOT, torchprobe

from torchprobe.analysis.state.verdict import judge_run
from torchprobe.errors import InputError
from torchprobe.launch.trigger import trigger
from torchprobe.report.status import show_status
from torchprobe.rundir.collectives import Collectives, Group, Operation
from torchprobe.rundir.heartbeat import Ending, Failure, Hang, HostMemory, Limit

RUN = Path("run")
GIB = 2**30
WAITS = Hang(place(12, phase="backward", activity="collective", name="all_reduce"))
STACK = 'Thread 0x000000000000000a (most recent call first):\n  File "/job/caf\\xe9.py", line 7 in parse\n'


def verdict(*keys):
    found = judge_run(RUN)
    return found["state"], [(one["kind"], *map(one.get, keys)) for one in found["findings"]]


def failed(kind="ValueError", cause=None, seconds_ago=0, line=10):
    return Ending(1, failure=Failure(kind, place(line), int((time.time() - seconds_ago) * 1e6), cause))


@pytest.mark.parametrize("clock_error", [-7200, 0, 7200])
@pytest.mark.parametrize(("age", "state"), [(1, "running"), (70, "running"), (130, "killed")])
def test_only_a_long_silence_is_a_kill_whatever_the_hosts_clock(age, state, clock_error):
    write_beat(0, 1, age, clock_error)
    assert judge_run(RUN)["state"] == state
    assert bool(judge_run(RUN)["notes"]) == (age == 70)


def test_a_run_without_heartbeats_gets_no_ending(capsys):
    stored = ROOT / "tests/stored/format-1"
    assert judge_run(stored)["state"] is None and show_status(stored, False, False) == 0
    assert "state is unknown" in capsys.readouterr().out


def test_like_ranks_are_folded_and_only_the_stuck_one_is_blamed(capsys):
    for rank in range(64):
        write_beat(rank, 64, hang=Hang(place(9, phase="data")) if rank == 1 else WAITS)
    assert verdict("rank", "line", "phase", "certain") == ("hung", [("hang", 1, 9, "data", True)])
    assert show_status(RUN, True, False) == 3
    text = capsys.readouterr().out
    assert text.startswith("hung: train.py on node0 and 7 other hosts") and "commit c0ffeec0ff" in text
    assert "Rank 1 has been at train.py:9 for 4 min" in text and "Ranks 0 and 2-63 wait in all_reduce" in text
    with pytest.raises(InputError, match=r"not running: it is hung\. Rank 1"):
        trigger(RUN, [], 3, None)


def test_ranks_that_wait_for_one_at_work_do_not_hang():
    write_beat(0, 2, place=place(activity="checkpoint"), idle_seconds=240, patience_seconds=600)
    write_beat(1, 2, hang=WAITS)
    assert verdict() == ("running", [])


@pytest.mark.parametrize(
    ("second", "reason"),
    [({"age": 300}, "died"), ({"ending": Ending(0), "place": place(in_step=False)}, "left"), (None, "no_record")],
)
def test_the_rank_that_is_not_there_is_blamed(second, reason):
    write_beat(0, 2, hang=WAITS)
    if second:
        write_beat(1, 2, **second)
    state, findings = verdict("rank", "reason")
    assert (state, findings[0]) == ("hung", ("hang", 1, reason))


def test_a_silent_rank_that_left_its_stacks_lives():
    write_beat(0, 1, age=3000).with_name(".frozen.0.txt").write_text(STACK)
    assert verdict("file", "line", "reason") == ("hung", [("hang", "/job/café.py", 7, "frozen")])


def test_under_nccl_only_the_counts_tell_who_waits():
    """All stand at `loss.item()`, since their GPUs wait. Rank 2's waits in a group that rank 3 has not entered."""

    def counts(world, pair):
        groups = {"0": Group("default_pg", "0-3", entered=world, first_unfinished=9 if world == 9 else None)}
        if pair:
            groups["1"] = Group("", "2-3", entered=pair, first_unfinished=5 if pair == 5 else None)
        return Collectives(
            groups, [Operation(name, one.first_unfinished) for name, one in groups.items() if one.first_unfinished]
        )

    for rank, collectives in enumerate([counts(9, 0), counts(9, 0), counts(8, 5), counts(8, 4)]):
        write_beat(rank, 4, hang=Hang(place(), collectives=collectives, uses_nccl=True))
    assert verdict("rank") == ("hung", [("hang", 3)])


def test_under_nccl_with_no_recorder_the_rank_that_is_behind_is_a_guess():
    for rank in range(3):
        write_beat(rank, 3, hang=Hang(place(9, phase="data") if rank == 1 else place(20, phase=None), uses_nccl=True))
    assert verdict("rank", "certain") == ("hung", [("hang", 1, False)])


def test_the_first_to_fail_is_found_across_clocks_that_differ():
    write_beat(0, 17, ending=failed("RuntimeError", "lost_peer", seconds_ago=50))
    write_beat(8, 17, age=20, clock_error=3600, ending=failed("KeyError", seconds_ago=20 - 3600))
    write_beat(16, 17, age=10, ending=failed("OSError", seconds_ago=10))
    assert verdict("rank", "exception") == ("crashed", [("crash", 8, "KeyError")])


@pytest.mark.parametrize(("idle", "reason"), [(21, "own_code"), (0.1, "late")])
def test_a_timeout_blames_the_rank_that_did_not_come(idle, reason):
    write_beat(0, 2, age=30, idle_seconds=20, ending=failed("RuntimeError", "timeout"))
    write_beat(1, 2, idle_seconds=idle)
    assert verdict("rank", "reason") == ("hung", [("hang", 1, reason)])
    write_beat(1, 2, age=30, idle_seconds=idle).with_name(".sigterm.0.txt").write_text(STACK)
    assert verdict("rank", "line") == ("hung", [("hang", 1, 7)])


@pytest.mark.parametrize(
    ("used", "kills", "expected"), [(10, 0, (False, False)), (63, 0, (True, False)), (63, 1, (True, True))]
)
def test_the_oom_killer_is_blamed_only_with_evidence(used, kills, expected):
    memory = HostMemory(8 * GIB, GIB, Limit("cgroup", used * GIB, 64 * GIB), oom_kills=kills)
    write_beat(0, 1, age=1000, memory=memory)
    assert verdict("signal", "host_bytes", "oom_killer", "certain") == (
        "killed",
        [("killed", "SIGKILL", 9 * GIB, *expected)],
    )


def test_only_the_latest_attempt_counts():
    for rank in range(3):
        write_beat(rank, 3, age=900, hang=WAITS)
    write_beat(0, 2, attempt=1, up=30)
    assert verdict() == ("running", []) and judge_run(RUN)["notes"] == ["There is no heartbeat of rank 1."]


@pytest.mark.parametrize(
    ("fields", "code", "refusal"),
    [
        ({"ending": Ending(0)}, 0, "has finished"),
        ({"ending": failed()}, 4, "ValueError"),
        ({"age": 900}, 5, "was killed"),
    ],
)
def test_the_exit_code_of_status_and_the_refusal_of_trigger(fields, code, refusal):
    write_beat(0, 1, **fields)
    assert json.loads(torchprobe("status", "run", "--json", code=code).stdout)["step"] == 40
    with pytest.raises(InputError, match=refusal):
        trigger(RUN, [], 3, None)


def _leaves(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _leaves(value[key], (*path, key))
    if path:
        yield path


@given(st.data())
def test_a_damaged_heartbeat_is_a_note_at_worst(capsys, data):
    collectives = Collectives({"0": Group("", "0-1", 0, 3, 3)}, [Operation("0", 3, "send", True, 1)])
    memory = HostMemory(GIB, GIB, Limit("cgroup", 1, 2), bytes_per_step=5, oom_counter=("/none", 0))
    write_beat(0, 2, hang=WAITS)
    path = write_beat(1, 2, hang=Hang(place(), collectives=collectives), memory=memory, ending=failed())
    beat = owner = json.loads(path.read_text())
    *parents, key = data.draw(st.sampled_from(list(_leaves(beat))))
    for parent in parents:
        owner = owner[parent]
    owner[key] = data.draw(st.sampled_from([None, -1, 0, 2**62, 1e300, "", "\x1b[2J", [], {}, True]))
    path.write_text(json.dumps(beat))
    assert show_status(RUN, False, False) in (0, 3, 4, 5) and "\x1b" not in capsys.readouterr().out
