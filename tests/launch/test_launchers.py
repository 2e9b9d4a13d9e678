"""`torchprobe run` in front of the command that people already use."""

import os
import shlex
import sys
from pathlib import Path

import pytest
from loops import MODEL, UNEDITED
from support import loopback, python, rows, script, torchprobe

from torchprobe.errors import InputError
from torchprobe.launch.launchers import command_in_place_of
from torchprobe.launch.script import Program

OURS = "torchprobe run --trace=3"


@pytest.fixture
def launchers_on_path(monkeypatch):
    """The commands are only looked for here, and never run."""
    for name in ("torchrun", "accelerate"):
        script("", name=f"bin/{name}").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")


def rewritten(line):
    script("")
    first, *rest = shlex.split(line)
    program = Program("-m", rest[0], rest[1:]) if first == "-m" else Program(None, first, rest)
    command = command_in_place_of(program, ["--trace=3"])
    return command and shlex.join(command[1:])


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("torchrun --standalone train.py --nnodes 7", f"--standalone --module {OURS} train.py --nnodes 7"),
        ("torchrun --role train.py train.py train.py", f"--role train.py --module {OURS} train.py train.py"),
        ("torchrun --nproc_per_node 2 -m jobs.train -m", f"--nproc_per_node 2 -m {OURS} -m jobs.train -m"),
        ("torchrun train.py -- a", f"--module {OURS} train.py -- a"),
        ("torchrun --no-python python train.py", f"--no-python {sys.executable} -m {OURS} python train.py"),
        ("-m torch.distributed.launch train.py", f"-m torch.distributed.launch --module {OURS} train.py"),
        ("accelerate launch --cpu train.py --cpu", f"launch --cpu --module {OURS} train.py --cpu"),
        ("accelerate launch -m jobs.train", f"launch -m {OURS} -m jobs.train"),
        ("python -u -W error -Xdev train.py -u", f"-u -W error -X dev -m {OURS} train.py -u"),
        ("python3 -Oum jobs.train -c", f"-Ou -m {OURS} -m jobs.train -c"),
        ("python -mjobs.train", f"-m {OURS} -m jobs.train"),
        ("python -c pass 1", f"-m {OURS} --code pass 1"),
        ("train.py torchrun", None),
    ],
)
def test_torchprobe_goes_before_the_script(launchers_on_path, typed, meant):
    if "accelerate" in typed:
        pytest.importorskip("accelerate")
    assert rewritten(typed) == meant


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("torchrun trian.py", "no script"),
        ("torchrun a.ipynb", "notebook"),
        ("torchrun --run-path train.py", "Leave it"),
    ],
)
def test_what_no_rank_could_run_is_refused_before_any_starts(launchers_on_path, typed, words):
    with pytest.raises(InputError, match=words):
        rewritten(typed)


def test_a_script_that_is_called_like_a_launcher_is_a_script_and_a_folder_is_not(launchers_on_path):
    script("", name="python")
    Path("torchrun").mkdir()
    assert rewritten("python train.py") is None and rewritten("torchrun train.py")


def test_python_with_flags_is_as_without_torchprobe():
    path = script(
        "import sys; print(sys.flags, sys.warnoptions, sys.argv, sys.orig_argv[1:], sys.path, sorted(vars()))"
    )
    for arguments in (["-O", "-W", "error", path, "-O"], ["-I", path], ["-m", "train"], ["-c", path.read_text(), "1"]):
        name = f"python3.{sys.version_info.minor}"
        assert torchprobe("run", name, *arguments).stdout == python(*arguments).stdout


def test_a_command_that_a_package_has_installed_is_run():
    script(f"#!{sys.executable}\nimport sys; print(sys.argv[1:])", name="bin/train-model").chmod(0o755)
    assert torchprobe("run", "train-model", "--lr", env={"PATH": Path("bin").absolute()}).stdout == "['--lr']\n"


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        ("python -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {MASTER_PORT}", 2),
        ("accelerate launch --cpu --num_processes 1", 1),
    ],
    ids=["torchrun", "accelerate"],
)
def test_each_rank_of_a_real_launcher_is_profiled(launcher, ranks):
    if "accelerate" in launcher:
        pytest.importorskip("accelerate")
    env = {**loopback(), "CUDA_VISIBLE_DEVICES": ""}
    path = script(MODEL, UNEDITED, "assert sys.argv[1:] == ['--lr', '1 2']")
    done = torchprobe("run", "--trace", "3", *launcher.format(**env).split(), path, "--lr", "1 2", env=env, fresh=True)
    [run] = Path("torchprobe-runs").iterdir()
    assert [
        (len(rows(run, rank=rank)), (run / f"rank{rank}/trace-train-3.json").exists()) for rank in range(ranks)
    ] == [(12, True)] * ranks
    assert done.stderr.count("Next: torchprobe report") == 1 and "no step" not in done.stderr.lower()
