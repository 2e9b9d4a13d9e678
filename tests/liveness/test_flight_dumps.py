"""`report` on flight-recorder dumps: made ones for each kind of hang, and real ones where they are at hand."""

import contextlib
import gzip
import io
import json
import pickle
import shutil
from pathlib import Path

import pytest
from support import OUTSIDE_DATA

from torchprobe.errors import InputError
from torchprobe.report import commands


def entry(number, name="all_reduce", group="0", done=False, size=8, **more):
    is_transfer = name.startswith(("send", "recv"))
    return {
        "pg_id": int(group),
        "process_group": (group, "default_pg" if group == "0" else f"group_{group}"),
        "collective_seq_id": 0 if is_transfer else number,
        "p2p_seq_id": number if is_transfer else 0,
        "profiling_name": f"nccl:{name}",
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "state": "completed" if done else "scheduled",
        "retired": done,
        "is_p2p": is_transfer,
        **more,
    }


def done(*numbers, **options):
    return [entry(number, done=True, **options) for number in numbers]


def write_dumps(ranks, groups=None, name="trace_{}", encode=pickle.dumps, only_active=False):
    """`ranks` has each rank's entries, or None for a rank that left no dump."""
    Path("dumps").mkdir(exist_ok=True)
    groups = {"0": list(range(len(ranks)))} | (groups or {})
    for rank, entries in enumerate(ranks):
        if entries is None:
            continue
        status = {}
        for one in entries:
            counts = status.setdefault(str(one["pg_id"]), {"last_completed_collective": -1})
            counts["last_enqueued_collective"] = number = one["collective_seq_id"] or one["p2p_seq_id"]
            counts["last_completed_collective"] = number if one["retired"] else counts["last_completed_collective"]
        kept = [one | {"record_id": at} for at, one in enumerate(entries) if not (only_active and one["retired"])]
        config = {key: {"name": key, "desc": "", "ranks": str(own)} for key, own in groups.items() if rank in own}
        dump = {"version": "2.10", "pg_config": config, "pg_status": status, "entries": kept}
        Path("dumps", name.format(rank)).write_bytes(encode(dump))
    return Path("dumps")


def printed(path, as_json=True, html=None):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        commands.report(path, as_json, html)
    return json.loads(out.getvalue()) if as_json else out.getvalue()


def blamed(path):
    return [(found.get("rank"), found.get("reason")) for found in printed(path)["findings"]]


WAITING, ABSENT = [*done(1, 2), entry(3)], done(1, 2)


@pytest.mark.parametrize("only_active", [False, True])
@pytest.mark.parametrize(
    ("ranks", "groups", "expected"),
    [
        pytest.param([WAITING, ABSENT, WAITING, ABSENT], {}, [(1, "absent"), (3, "absent")], id="never entered"),
        pytest.param([WAITING, WAITING, None], {}, [(2, "no_record")], id="the last rank left no dump"),
        pytest.param([ABSENT, ABSENT], {}, [], id="healthy"),
        pytest.param([WAITING, WAITING], {}, [(None, None)], id="all have entered"),
        pytest.param([[*done(1, 2, 3), entry(4)]] * 2 + [WAITING], {}, [(2, "unfinished")], id="a GPU stopped"),
        pytest.param(
            [[*done(1, 2, 3), entry(4)], [*WAITING, entry(4)], WAITING],
            {},
            [(2, "unfinished")],
            id="a GPU stopped in mid-collective",
        ),
        pytest.param([WAITING, [*ABSENT, entry(3, "barrier")], WAITING], {}, [(1, "mismatch")], id="another call"),
        pytest.param([[*ABSENT, entry(3, size=9)], WAITING, WAITING], {}, [(0, "mismatch")], id="another size"),
        pytest.param(
            [WAITING, [*ABSENT, *done(1, group="1"), entry(2, group="1")], [*ABSENT, *done(1, group="1")]],
            {"1": [1, 2]},
            [(2, "absent")],
            id="a chain through two groups",
        ),
        pytest.param(
            [WAITING, WAITING, [*ABSENT, entry(1, group="1")]],
            {"1": [0, 1, 2]},
            [(2, "mismatch")],
            id="a circle through two groups",
        ),
        pytest.param(
            [[entry(7, "recv 0<-1", "1")], [entry(9, "recv 1<-2", "1")], done(5, name="send 2->1", group="1")],
            {"1": [0, 1, 2]},
            [(2, "absent")],
            id="a pipeline",
        ),
        pytest.param(
            [
                [entry(1, "send 0->1"), *done(1, name="coalesced", is_p2p=True, p2p_seq_id=1), entry(2, "send 0->2")],
                [],
                [],
            ],
            {},
            [(2, "absent")],
            id="a finished batch of sends",
        ),
    ],
)
def test_the_ranks_to_blame_and_no_others(ranks, groups, expected, only_active):
    assert blamed(write_dumps(ranks, groups, only_active=only_active)) == expected


def test_of_two_ranks_that_disagree_the_one_with_the_rare_call_is_blamed():
    frames = [{"filename": "/x/site-packages/torch/distributed/c10d.py", "line": 1, "name": "barrier"}]
    frames.append({"filename": "/home/me/train.py", "line": 40, "name": "main"})
    [found] = printed(write_dumps([WAITING, [*ABSENT, entry(3, "barrier", frames=frames)]]))["findings"]
    assert (found["rank"], found["line"], found["certain"]) == (1, 40, False)


def test_gloo_dumps_after_a_timeout_have_every_entry_retired():
    assert blamed(write_dumps([done(1, 2, 3), done(1, 2), done(1, 2, 3)])) == [(1, "behind")]


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("rank{}.json", lambda dump: json.dumps(dump, sort_keys=True).encode()),
        ("nccl_trace_rank_{}.pkl.gz", lambda dump: gzip.compress(pickle.dumps(dump, 2))),
        ("{:03}", pickle.dumps),
    ],
)
def test_dumps_as_people_save_them(name, encode):
    folder = write_dumps([WAITING, ABSENT], name=name, encode=encode)
    (folder / "job_7.log").write_text("a log")
    assert blamed(folder) == [(1, "absent")]
    assert "Rank 1 never entered all_reduce 3" in printed(folder, as_json=False, html=Path("page.html"))
    assert "Rank 1 never entered" in Path("page.html").read_text()


class _RunsCode:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


def test_a_dump_that_is_cut_off_or_would_run_code_is_skipped():
    folder = write_dumps([WAITING, ABSENT, WAITING, WAITING])
    (folder / "trace_2").write_bytes((folder / "trace_2").read_bytes()[:200])
    (folder / "trace_3").write_bytes(pickle.dumps({"pg_config": {}, "entries": [_RunsCode()]}))
    report = printed(folder)
    assert [found["rank"] for found in report["findings"] if found["certain"]] == [1]
    assert "cut off" in report["notes"][0] and "would run code" in report["notes"][1] and not Path("ran").exists()
    with pytest.raises(InputError, match="would run code"):
        printed(folder / "trace_3")


def test_one_dump_blames_nobody():
    report = printed(write_dumps([WAITING, ABSENT]) / "trace_0")
    assert not report["findings"] and "Give the folder" in report["notes"][0]


@pytest.mark.skipif(not (OUTSIDE_DATA / "hang_gil").is_dir(), reason="needs the real dumps")
@pytest.mark.parametrize("name", ["hang_gil", "hang_gpu_error"])
def test_real_hangs(name):
    expected = json.loads((OUTSIDE_DATA / "expected.json").read_text())[name]["ranks"]
    for lost in (None, expected[0], 3):  # rank 3 waits for the next pipeline stage, and nobody's oldest call for it
        shutil.copytree(OUTSIDE_DATA / name, f"without{lost}", ignore=shutil.ignore_patterns(f"_dump_{lost}"))
        Path(f"without{lost}").chmod(0o700)
        assert [rank for rank, _ in blamed(Path(f"without{lost}"))] == expected
