"""Real gloo processes on loopback, started in each of the usual ways."""

from pathlib import Path

import pytest
from loops import FABRIC, HUGGING_FACE, LIGHTNING, LIGHTNING_TASK, MODEL, PHASES, captured_steps, captures, during
from support import (
    export,
    loopback,
    nvtx_ranges,
    python,
    report,
    rows,
    running,
    running_ranks,
    script,
    torchprobe,
    wait_until,
    warnings_in,
)

TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")

DDP = """
import torch.distributed as dist
def wrap(model): return nn.parallel.DistributedDataParallel(model)
def train(steps=lambda loader: loader, batches=14):
    model = wrap(make_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, (batch,) in enumerate(steps(make_loader(batches))):
        model(batch).sum().backward()
        during(step)
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()
"""
UNDER_TORCHRUN = "dist.init_process_group('gloo'); train(); dist.destroy_process_group()"


@pytest.fixture
def env():
    return {**loopback(), "CUDA_VISIBLE_DEVICES": ""}


def torchrun(env, *args, options=()):
    return (*TORCHRUN, f"--master-port={env['MASTER_PORT']}", *options, "-m", "torchprobe", "run", *args)


def run_two_ranks(env, *args):
    """Returns what they wrote to stderr."""
    with running_ranks(2, "-m", "torchprobe", "run", *args, env=env) as processes:
        codes = [process.wait() for process in processes]
    stderr = Path("stderr0.txt").read_text() + Path("stderr1.txt").read_text()
    assert codes == [0, 0], stderr
    return stderr


def numbers(run, rank):
    return [row["step"] for row in rows(run, rank=rank)]


def only_run():
    [run] = Path("torchprobe-runs").iterdir()
    return run


@pytest.mark.nsys
def test_torchrun_captures_only_the_chosen_rank_and_no_canary(env):
    path = script(
        MODEL,
        DDP,
        UNDER_TORCHRUN,
        "open(os.environ['RANK'], 'w').write(str('ToolsInjection' in open('/proc/self/maps').read()))",
    )
    done = python(*torchrun(env, "--capture", "10:12", "--ranks", "1", path), env={**env, "anything": "canary-value"})
    run = only_run()
    [capture] = captures(run)
    assert capture == run / "rank1/rank1-train-10-11.nsys-rep"
    assert captured_steps(capture) == [(10, PHASES), (11, PHASES)]
    assert [Path(rank).read_text() for rank in "01"] == ["False", "True"]
    assert export(capture) and not any(b"canary" in file.read_bytes() for file in run.rglob("*.*"))
    assert numbers(run, 0) == numbers(run, 1) == list(range(14)) and done.stderr.count("torchprobe report") == 1


def test_a_launchers_local_rank_flag_reaches_the_script(env):
    launch = ["-m", "torch.distributed.launch", *torchrun(env)[2:]]
    path = script(MODEL, DDP, UNDER_TORCHRUN, "open(os.environ['RANK'], 'w').write(' '.join(sys.argv[1:]))")
    python(*launch, path, "--lr", "3", env=env)
    assert [Path(rank).read_text() for rank in "01"] == ["--local-rank=0 --lr 3", "--local-rank=1 --lr 3"]
    assert numbers(only_run(), 1) == list(range(14))


def test_fsdp_unedited(env):
    sharded = """
        from torch.distributed.fsdp import fully_shard
        def wrap(model):
            fully_shard(model[0])
            return fully_shard(model)
    """
    run_two_ranks(env, "--output=run", script(MODEL.replace("inplace=True", ""), DDP, sharded, UNDER_TORCHRUN))
    assert numbers("run", 1) == list(range(14)) and all(set(row["host_ns"]) == PHASES for row in rows("run"))


def test_an_elastic_restart_adds_an_attempt(env):
    fails_once = during("if step == 5 and os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': sys.exit(1)")
    alone = "def wrap(model): return model\ndist.barrier = lambda: None\ntrain()"
    python(*torchrun(env, script(MODEL, DDP, fails_once, alone), options=["--max-restarts=1"]), env=env)
    summary = report(only_run())
    assert (summary["attempts"], summary["ranks"], summary["stages"]["train"]["steps"]) == (2, 2, 14)


@pytest.mark.parametrize("loop", [FABRIC, LIGHTNING], ids=["fabric", "lightning"])
def test_an_elastic_restart_of_a_framework_doubles_nothing(env, loop):
    pytest.importorskip("lightning")
    fails_once = during("if step == 5 and os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': sys.exit(1)")
    path = script(MODEL, loop, fails_once, "train({})")
    python(*TORCHRUN, "--nproc-per-node=1", f"--master-port={env['MASTER_PORT']}", "--max-restarts=1", path, env=env)
    summary = report(only_run())
    assert (summary["attempts"], summary["stages"]["train"]["steps"]) == (2, 12)
    assert summary["stages"]["train"]["spans"]["backward"]["count"] == 12


def test_the_hugging_face_trainer_on_two_ranks(env):
    pytest.importorskip("transformers")
    stderr = run_two_ranks(env, script(HUGGING_FACE, "train([], 7)"))
    for rank in (0, 1):
        everything = rows(only_run(), rank=rank)
        steps = [row for row in everything if row["stage"] == "train"]
        assert {row["spans"]["forward"][0] for row in steps} == {2} and len(everything) - len(steps) == 3
        assert [row["step"] for row in steps] == list(range(7)) and all(set(row["host_ns"]) == PHASES for row in steps)
    assert stderr.count("torchprobe report") == 1 and not warnings_in(stderr)


LAUNCHES = {
    "ddp": (LIGHTNING_TASK, "L.Trainer(strategy='ddp', devices=2, max_epochs=1, **QUIET).fit(Task(), make_loader(16))"),
    "ddp_spawn": (
        LIGHTNING_TASK,
        """
        if __name__ == "__main__":
            L.Trainer(strategy="ddp_spawn", devices=2, max_epochs=1, **QUIET).fit(Task(), make_loader(16))
        """,
    ),
    "fabric": (
        """
        from lightning.fabric import Fabric
        fabric = Fabric(strategy="ddp", devices=2)
        fabric.launch()
        model = make_model()
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for (batch,) in fabric.setup_dataloaders(make_loader(16)):
            fabric.backward(model(batch).sum())
            optimizer.step()
        """,
    ),
    "mp.spawn": (
        DDP,
        """
        import torchprobe as tp
        from torchprobe.adapters.plain import instrument
        def worker(rank):
            with tp.Probe() as probe:
                dist.init_process_group("gloo", rank=rank, world_size=2)
                train(probe.steps, 8)
        if __name__ == "__main__":
            torch.multiprocessing.spawn(worker, nprocs=2)
        """,
    ),
}


@pytest.mark.nsys
@pytest.mark.parametrize("chosen", ["all", "1"])
@pytest.mark.parametrize("launch", LAUNCHES)
def test_each_chosen_rank_has_its_steps_in_a_report_once(env, launch, chosen):
    if launch != "mp.spawn":
        pytest.importorskip("lightning")
    done = torchprobe("run", "--capture=3:5", f"--ranks={chosen}", script(MODEL, *LAUNCHES[launch]), env=env)
    run = only_run()
    steps = [
        (found.pid, found.payload)
        for capture in captures(run)
        for found in nvtx_ranges(capture)
        if found.name == "step"
    ]
    pids = {pid for pid, _ in steps}
    assert len(pids) == (2 if chosen == "all" else 1) and sorted(steps) == [
        (pid, n) for pid in sorted(pids) for n in (3, 4)
    ]
    assert chosen == "all" or captures(run) == [run / "rank1/rank1-train-3-4.nsys-rep"]
    assert numbers(run, 0) == numbers(run, 1) == list(range(8))
    assert done.stderr.count("Next: torchprobe report") == 1 and "no step" not in done.stderr.lower()


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_ranks_with_their_own_callback_agree_on_the_run(env, strategy):
    pytest.importorskip("lightning")
    source = f"""
        from torchprobe.adapters.lightning import ProbeCallback
        if __name__ == "__main__":
            trainer = L.Trainer(strategy={strategy!r}, devices=2, max_epochs=1, callbacks=[ProbeCallback()], **QUIET)
            trainer.fit(Task(), make_loader(8))
    """
    python(script(MODEL, LIGHTNING_TASK, source), env=env)
    assert numbers(only_run(), 0) == numbers(only_run(), 1) == list(range(4))


@pytest.mark.nsys
def test_a_trigger_opens_the_same_window_on_every_rank(env):
    until_told = during("""
        time.sleep(0.05)
        stop = torch.tensor(int(os.path.exists("stop")))
        dist.all_reduce(stop)
        if stop: sys.exit()
    """)
    path = script(MODEL, DDP, until_told, "dist.init_process_group('gloo'); train(batches=10_000)")
    with running(*torchrun(env, "--capture=triggered", "--output=run", path), env=env) as job:
        wait_until(lambda: len(rows("run")) > 20)
        first = int(torchprobe("trigger", "run", "--steps=2").stdout.split(".")[0].split()[-1])
        wait_until(lambda: len(captures()) == 2)
        Path("stop").touch()
        job.wait()
    assert [captured_steps(capture) for capture in captures()] == [[(first, PHASES), (first + 1, PHASES)]] * 2
