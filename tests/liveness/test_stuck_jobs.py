"""Real processes that hang, crash or are killed, and healthy ones that only pause."""

import os
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import ANY

import pytest
from support import loopback, python, report, rows, running, running_ranks, script, torchprobe, wait_until

from torchprobe.analysis.state.ranks import read_ranks
from torchprobe.analysis.state.verdict import judge_run

JOB = Path(__file__).with_name("stuck_job.py")
RUN = Path("run")
WATCHED = ("-m", "torchprobe", "run", "--output=run", "--hang-after=2")
NO_PROGRESS = "has made no progress"


def line_of(fault, path=JOB):
    lines = path.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if fault in line.partition("  # ")[2].split())


def verdict(*keys):
    found = judge_run(RUN) if RUN.is_dir() else {"state": None, "findings": []}
    return found["state"], [(one["kind"], *map(one.get, keys)) for one in found["findings"]]


def wait_for_hang(ranks):
    """Until every rank has recorded it. On a busy machine, a slow start may be taken for a passing one."""

    def is_recorded():
        states = read_ranks(RUN).ranks.values() if RUN.is_dir() else []
        return sum(state.is_overdue for state in states) == ranks

    wait_until(lambda: is_recorded() and not time.sleep(1) and is_recorded(), 120)


def kill(processes, number=signal.SIGKILL):
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)
    for process in processes:
        process.wait()


@contextmanager
def job(count, *arguments):
    with running_ranks(count, *arguments) as ranks:
        try:
            yield ranks
        finally:
            kill(ranks)


def hangs(*keys):
    state, findings = verdict(*keys)
    return state, [tuple(rest) for kind, *rest in findings if kind == "hang"]


@pytest.mark.parametrize(
    ("fault", "count", "step", "reason"),
    [
        ("own_code", 3, 5, "own_code"),
        ("lock", 1, 5, "lock"),
        ("worker", 2, 5, "loader"),
        ("spawned_worker", 1, 5, "loader"),
        ("forked_worker", 1, 5, "loader"),
        ("frozen_worker", 1, 5, "loader"),
        ("frozen", 2, 5, "frozen"),
        ("left", 2, 4, "mismatch"),
        ("skipped", 2, 6, "mismatch"),
        ("start", 2, None, "own_code"),
        ("end", 2, 7, "own_code"),
    ],
)
def test_a_hang_names_its_rank_and_line_before_and_after_the_kill(fault, count, step, reason):
    step = ANY if "frozen" in fault else step  # the batches and heartbeats before it may never get out
    expected = "hung", [(count - 1, str(JOB), line_of(fault), step, reason)]
    with job(count, *WATCHED, JOB, fault) as ranks:
        wait_until(lambda: hangs("rank", "file", "line", "step", "reason") == expected, 90)
        wait_for_hang(count)
        assert hangs("rank", "file", "line", "step", "reason") == expected
        assert all(rank.poll() is None for rank in ranks)
        kill(ranks, signal.SIGTERM if count == 2 else signal.SIGKILL)
    assert hangs("rank", "file", "line", "step", "reason") == expected
    assert sorted(path.name for path in RUN.iterdir()) == [f"rank{rank}" for rank in range(count)]
    message = Path(f"stderr{count - 1}.txt").read_text()
    if fault == "frozen":
        assert "holds the GIL" in message
    else:
        assert message.count(f"{JOB.name}:{line_of(fault)}") == 1
        assert any(f"line {line_of(fault)}," in path.read_text() for path in RUN.glob(f"rank{count - 1}/hang*.txt"))
    if fault == "own_code":
        whole = report(RUN)
        assert whole["state"] == "hung" and "Ranks 0-1 waited in all_reduce" in whole["findings"][0]["message"]
        Path("dumps").mkdir()
        for rank in range(count):
            max(RUN.glob(f"rank{rank}/flight-*"), key=os.path.getmtime).rename(f"dumps/{rank}")
        assert [found["rank"] for found in report("dumps")["findings"]] == [2]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("raises", ("crashed", [("crash", 1, line_of("raises"))])),
        ("timeout", ("hung", [("hang", 1, line_of("timeout"))])),
        ("died", ("killed", [("killed", 1)])),
        ("ended", ("crashed", [("crash", 1)])),
    ],
)
def test_the_rank_that_fails_for_want_of_another_is_not_blamed(fault, expected):
    with job(2, *WATCHED[:-1], JOB, fault) as ranks:
        assert ranks[0].wait() != 0
        if fault == "timeout":
            kill(ranks, signal.SIGTERM)  # as torchrun would
        ranks[1].wait()
    assert verdict(*["rank", "line"][: len(expected[1][0]) - 1]) == expected


@pytest.mark.parametrize(
    ("fault", "exception", "phase"), [("raises", "ValueError", "forward"), ("worker_raises", "KeyError", "data")]
)
def test_a_crash_has_its_type_and_place_but_no_message_or_argument(fault, exception, phase):
    torchprobe("run", "--output=run", JOB, fault, "--token=hunter2", code=1)
    assert verdict("exception", "step", "phase", "line") == (
        "crashed",
        [("crash", exception, 5, phase, line_of(fault))],
    )
    assert judge_run(RUN)["job"].items() >= {"script": JOB.name, "exit_code": 1}.items()
    assert not [path for path in RUN.glob("*/*") if b"hunter2" in path.read_bytes()]


def test_a_killed_worker_is_named():
    torchprobe("run", "--output=run", JOB, "worker_killed", code=1)
    state, findings = verdict("process", "oom_killer", "signal")
    assert (state, findings[0][:3]) == ("crashed", ("killed", "worker", False))
    assert findings[0][3] == "SIGKILL" or verdict("exception")[1][1] != ("crash", "RuntimeError")


def test_a_worker_that_dies_while_handing_over_a_batch_is_named():
    source = """
    import multiprocessing.connection, socket
    socket.socket(socket.AF_UNIX).bind("dead")
    class FromTheDying:
        def __reduce__(self):  # a tensor's memory is fetched from its worker's socket, which outlives the worker
            return multiprocessing.connection.Client, ("dead",)
    def collate(samples):
        return FromTheDying() if samples[0] == 4 else torch.ones(2)
    multiprocessing.set_start_method("fork")
    for batch in torch.utils.data.DataLoader(range(9), num_workers=1, collate_fn=collate):
        model(batch).sum().backward(), optimizer.step()
    """
    torchprobe("run", "--output=run", script(LOOP, source), code=1)
    assert verdict("process", "exception")[1] == [("killed", "worker", None), ("crash", None, "ConnectionRefusedError")]


LOOP = """
import ctypes, os, signal, sys, time, torch, torchprobe as tp
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def train(steps, during=lambda step: None):
    for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(steps, 2))):
        model(batch).sum().backward()
        during(step)
        optimizer.step()
"""


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL", "SIGINT"])
def test_a_kill_is_told_by_its_signal_and_ends_the_job_as_it_would_have(name):
    path = script(LOOP, "train(9, lambda step: step == 5 and time.sleep(3000))  # sleeps")
    with running("-m", "torchprobe", "run", "--output=run", path) as process:
        wait_until(
            lambda: (
                RUN.is_dir()
                and [group.get("line") for group in judge_run(RUN)["rank_groups"]] == [line_of("sleeps", path)]
            )
        )
        assert verdict() == ("running", [])
        process.send_signal(signal.Signals[name])
        assert process.wait() == -signal.Signals[name]
    assert verdict("signal", "step", "line", "oom_killer") == (
        "killed",
        [("killed", name, 5, line_of("sleeps", path), False)],
    )


@pytest.mark.parametrize(
    ("ending", "code", "expected"),
    [
        ("train(3)", 0, ("finished", [])),
        ("train(3); sys.exit(7)", 7, ("crashed", [("crash", None)])),
        ("open('no such file')", 1, ("crashed", [("crash", None)])),
        (
            "signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)); train(3); signal.raise_signal(signal.SIGTERM)",
            0,
            ("killed", [("killed", "SIGTERM")]),
        ),
    ],
)
def test_endings(ending, code, expected):
    torchprobe("run", "--output=run", script(LOOP, ending), code=code)
    assert verdict("signal") == expected and judge_run(RUN)["job"]["exit_code"] == code
    assert not list(RUN.glob("*/.*"))


@pytest.mark.parametrize("pause", ["time.sleep(7)", "ctypes.PyDLL(None).sleep(7)"])
def test_a_job_that_recovers_has_a_stall(pause):
    path = script(LOOP, f"train(9, lambda step: {pause} if step == 5 else time.sleep(0.2))  # pauses")
    torchprobe(*WATCHED[2:], path)
    assert verdict("line") == ("finished", [("stall", line_of("pauses", path))])


LONG_PAUSES = """
import torch.distributed as dist
class SlowToSave:
    def __reduce__(self):
        time.sleep(5)
        return int, ()
def slow_compiler(graph, inputs):
    time.sleep(5)
    return graph
def pause(step):
    if dist.get_rank() == 1:
        if step == 2:
            torch.save(SlowToSave(), "checkpoint.pt")
        if step == 4:
            torch.compile(lambda x: x + 1, backend=slow_compiler)(torch.ones(1))
        if step == 6:
            with tp.span("upload", domain="checkpoint"):
                time.sleep(5)
    dist.barrier()
dist.init_process_group("gloo")
train(8, pause)
"""


def test_a_checkpoint_or_compilation_on_one_rank_is_no_hang_on_any():
    with job(2, *WATCHED, script(LOOP, LONG_PAUSES)) as ranks:
        while any(rank.poll() is None for rank in ranks):
            assert verdict()[0] != "hung"
            time.sleep(0.2)
    assert verdict() == ("finished", [])
    assert NO_PROGRESS not in Path("stderr0.txt").read_text() + Path("stderr1.txt").read_text()


def test_a_job_that_was_suspended_goes_on_untouched():
    path = script(LOOP, "train(10**6, lambda step: os.path.exists('enough') and sys.exit())")
    with running(*WATCHED, path) as process:
        wait_until(lambda: verdict()[0] == "running")
        process.send_signal(signal.SIGSTOP)
        wait_until(lambda: verdict("reason") == ("hung", [("hang", "stopped")]))
        time.sleep(3)
        process.send_signal(signal.SIGCONT)
        time.sleep(2)
        assert not (RUN / "rank0/.frozen.0.txt").read_text()
        Path("enough").touch()
        assert process.wait() == 0
    assert verdict() == ("finished", []) and "GIL" not in Path("stderr.txt").read_text()


SPAWNS = """
import os, sys, time, torch, torch.distributed as dist, torch.multiprocessing as mp
def idle(_):
    time.sleep(5)
def join(rank):
    dist.init_process_group("gloo", rank=2 * rank, world_size=3)  # joins
if __name__ == "__main__":
    mp.start_processes(globals()[sys.argv[1]], nprocs=2, start_method="spawn")
"""


def test_launchers_and_helpers_stay_quiet():
    done = torchprobe(*WATCHED[2:], script(SPAWNS), "idle")
    assert NO_PROGRESS not in done.stderr and not RUN.exists()


def test_spawned_ranks_are_recorded_in_their_rendezvous():
    with running(*WATCHED, script(SPAWNS), "join", env=loopback()) as launcher:
        try:
            wait_until(lambda: hangs("rank", "reason") == ("hung", [(1, "no_record")]))
        finally:
            kill([launcher])
    assert sorted(str(path.relative_to(RUN)) for path in RUN.glob("*/state*")) == [
        "rank0/state.0.json",
        "rank2/state.0.json",
    ]


def test_a_probe_left_open_at_a_prompt_is_no_hang():
    path = script(LOOP, "probe = tp.Probe(output='run', hang_after=1).start()\nlist(probe.steps(range(3)))")
    typed = "import select\nselect.select([], [], [], 4)\n"
    assert NO_PROGRESS not in python("-i", path, input=typed).stderr and verdict() == ("finished", [])


@pytest.mark.parametrize("hook", ["on_step_end", "on_close"])
def test_a_listener_that_hangs_is_named(hook):
    source = f"""
    class Notifier(tp.Listener):
        def {hook}(self, *_):
            time.sleep(3000)  # sends
    with tp.Probe(output="run", hang_after=1, listeners=[Notifier()]) as probe:
        list(probe.steps(range(3)))
    """
    with running(path := script(LOOP, source)):
        wait_until(lambda: verdict("line") == ("hung", [("hang", line_of("sends", path))]), 60)
        assert "in the listener Notifier" in judge_run(RUN)["findings"][0]["message"]


def test_a_stalled_disk_does_not_keep_the_message_back_or_the_job_from_dying():
    source = """
    class Stalls(tp.Listener):
        def on_start(self, run):
            run.in_background(lambda: time.sleep(3000))
    with tp.Probe(output="run", hang_after=1, listeners=[Stalls()]) as probe:
        for step in probe.steps(range(3)):
            time.sleep(3000 * step)
    """
    with running(script(LOOP, source)) as process:
        wait_until(lambda: NO_PROGRESS in Path("stderr.txt").read_text())
        process.terminate()
        assert process.wait() == -signal.SIGTERM


OWN_WATCHDOG = """
import faulthandler, glob, multiprocessing
faulthandler.dump_traceback_later(4, file=(dump := open("own.txt", "w")))
def look(step):
    if step == 3:
        time.sleep(1.5)
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,))
        child.start(), time.sleep(0.5), child.terminate(), child.join()
        print(child.exitcode, list(map(signal.getsignal, signal.valid_signals())), faulthandler.is_enabled())
        print(sum(map(os.path.getsize, glob.glob("run/*/.sigterm*"))))
        time.sleep(3)
train(5, look)
print("Timeout" in open("own.txt").read())
"""


def test_the_jobs_own_faulthandler_signals_and_children_are_as_without_us():
    path = script(LOOP, OWN_WATCHDOG)
    assert torchprobe("run", "--output=run", path).stdout == python(path).stdout


LEAK = """
import sys, time, torch
kept = []
class Leaky(torch.utils.data.Dataset):
    def __len__(self): return 120
    def __getitem__(self, index):
        kept.append(b"x" * 2 * 2**20)
        return torch.ones(2)
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
if __name__ == "__main__":
    torch.multiprocessing.set_start_method(sys.argv[2])
    for batch in torch.utils.data.DataLoader(Leaky(), num_workers=int(sys.argv[1])):
        model(batch).sum().backward(); optimizer.step(); time.sleep(0.05)
"""


@pytest.mark.parametrize(("workers", "start_method"), [(0, "fork"), (2, "fork"), (2, "forkserver")])
def test_memory_growth_says_which_process_grows(workers, start_method):
    process, advice = ("worker", "every worker") if workers else ("main", "losses")
    torchprobe("run", "--output=run", script(LEAK), workers, start_method)
    [found] = [found for found in report(RUN)["findings"] if found["kind"] == "memory_growth"]
    assert found["process"] == process and advice in found["action"]
    assert found["bytes_per_step"] == pytest.approx(2 * 2**20, rel=0.25)
    assert any("main_bytes" in row for row in rows(RUN))


@pytest.mark.simulator
def test_a_sticky_cuda_error_is_said_to_come_from_earlier_work():
    source = """
    model.cuda()
    for step in range(5):
        if step == 3:
            ctypes.CDLL(None).cudasim_set_sticky_error(710)
        model(torch.ones(2, device="cuda")).sum().backward()
        optimizer.step()
    """
    torchprobe("run", "--output=run", script(LOOP, source), cuda=True, code=None)
    assert verdict("cause", "certain") == ("crashed", [("crash", "sticky_cuda", False)])
    assert "earlier work" in judge_run(RUN)["findings"][0]["message"]


@pytest.mark.gpu
def test_nccl_counts_are_read_while_the_gpu_is_busy():
    source = """
    import torch.distributed as dist
    dist.init_process_group("nccl", rank=0, world_size=1, device_id=torch.device("cuda", 0))
    ones = torch.ones(8, device="cuda")
    def reduce(step):
        if step == 3:
            torch.cuda._sleep(10**11)
        dist.all_reduce(ones)
        ones.sum().item()  # waits
    train(5, reduce)
    """
    with running(*WATCHED, path := script(LOOP, source), cuda=True, env=loopback()):
        wait_until(lambda: hangs("step", "line") == ("hung", [(3, line_of("waits", path))]), 60)
        hang = read_ranks(RUN).ranks[0].beat.hang
    assert hang.uses_nccl and [operation.group for operation in hang.collectives.blocked_in] == ["0"]
    assert list(RUN.glob("rank0/flight-nccl*.pickle"))


def test_a_rank_outside_a_group_follows_the_wait_through_it():
    source = """
    import os, torch.distributed as dist
    os.environ["TORCH_FR_BUFFER_SIZE"] = "2000"
    dist.init_process_group("gloo")
    rank, first, second = dist.get_rank(), dist.new_group([0, 1]), dist.new_group([1, 2])
    def exchange(step):
        if (rank, step) == (2, 4):
            while True: pass  # spins
        for group in [second] * (rank > 0) + [first] * (rank < 2):
            dist.all_reduce(torch.ones(1), group=group)
    train(9, exchange)
    """
    with job(3, *WATCHED, path := script(LOOP, source)):
        wait_for_hang(3)
        assert hangs("rank", "line") == ("hung", [(2, line_of("spins", path))])
        assert all(state.beat.hang.collectives for state in read_ranks(RUN).ranks.values())


def test_a_rank_that_starts_another_waits_quietly_while_that_is_busy_starting():
    source = """
    import subprocess, torch.distributed as dist
    other = "sum(range(10**8)); import torch.distributed as dist; dist.init_process_group('gloo')"
    child = subprocess.Popen([sys.executable, "-c", other], env={**os.environ, "RANK": "1"})
    dist.init_process_group("gloo")
    train(3)
    child.wait()
    """
    done = torchprobe(*WATCHED[2:], script(LOOP, source), env={**loopback(), "RANK": 0, "WORLD_SIZE": 2})
    assert NO_PROGRESS not in done.stderr and verdict() == ("finished", [])
