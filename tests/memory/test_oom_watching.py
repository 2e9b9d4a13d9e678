"""What a job sees when it runs out of memory, and what is left on disk."""

import pickle
from pathlib import Path

import pytest
from scenarios import PRELUDE, line_of, run_on_cuda
from support import python, script

from torchprobe.analysis.snapshot import analyse_snapshot


def pickles(folder):
    return sorted(Path(folder).rglob("*.pickle"))


def only_report(folder):
    (path,) = pickles(folder)
    return analyse_snapshot(path)


@pytest.mark.cuda
def test_forward_and_backward_each_leave_one_snapshot_and_the_error():
    done = run_on_cuda("""
        def train(folder, fails_in, steps):
            with tp.Probe(output=folder) as probe:
                weight = torch.zeros(1, device="cuda", requires_grad=True)
                for step in probe.steps(range(steps)):
                    rows = 1 << 40 if step == steps - 1 else 8
                    with tp.span("forward"):
                        wide = weight.expand(rows)
                        loss = (wide * 2 if fails_in == "forward" else wide)[:4].sum()
                    with tp.span("backward"):
                        loss.backward()

        for folder, steps in (("forward", 2), ("backward", 2), ("late", 30)):
            try:
                train(folder, folder, steps)
            except torch.OutOfMemoryError as error:
                assert type(error) is torch.OutOfMemoryError and str(error).startswith("CUDA out of memory")
                assert error.__context__ is None and not vars(error)
            else:
                raise AssertionError
        assert not recording()
        print(torch.cuda._memory_viz.trace_plot(pickle.load(open("late/rank0/oom-train-29.pickle", "rb")))[:9])
        print(torch.cuda._memory_viz.segsum(pickle.load(open("forward/rank0/oom-train-1.pickle", "rb")))[:1])
    """)

    for folder, phase, step, text in (
        ("forward", "forward", 1, "wide * 2"),
        ("backward", "backward", 1, "loss.backward()"),
        ("late", "backward", 29, "loss.backward()"),
    ):
        (path,) = pickles(folder)
        assert path.name == f"oom-train-{step}.pickle"
        assert path.read_bytes().startswith(b"\x80\x04")
        assert [entry["action"] for entry in pickle.loads(path.read_bytes())["device_traces"][0]].count("oom") == 1
        (finding,) = analyse_snapshot(path)["findings"]
        assert (finding["rank"], finding["step"], finding["phase"], finding["line"]) == (0, step, phase, line_of(text))
        diagnosis = path.with_suffix(".txt").read_text()
        assert diagnosis.strip() in done.stderr
        assert len(diagnosis.splitlines()) <= 15
        assert path.with_suffix(".svg").read_text().startswith("<svg")


@pytest.mark.cuda
def test_every_form_of_watch_gives_one_snapshot_per_error():
    run_on_cuda(
        """
        @tp.watch_oom("function")
        def function():
            too_much()

        @tp.watch_oom("generator")
        def generator():
            yield too_much()

        with caught:
            function()
        with caught:
            list(generator())
        with caught, tp.Probe(output="probe-outside"), tp.step(), tp.watch_oom("outer"), tp.watch_oom("inner"):
            too_much()
        with caught, tp.watch_oom("around"), tp.Probe(output="probe-inside"), tp.step():
            too_much()
        with caught, tp.Probe(output="unselected", ranks=[3]), tp.step():
            too_much()
        with caught, tp.Probe(output="off", memory=False), tp.step():
            too_much()
        with caught, tp.Probe(disable=True), tp.watch_oom("disabled"):
            too_much()
        with caught:
            too_much()

        def in_thread():
            with caught:
                too_much()

        with tp.watch_oom("thread"):
            thread = threading.Thread(target=in_thread)
            thread.start()
            thread.join()

        with tp.watch_oom("compiled"), caught:
            torch.compile(lambda x: (print(end=""), too_much()), backend="eager")(take(1))
        assert not recording()
        """,
        env={"TORCHPROBE_TEST_TOKEN": "", "SERVICE_TOKEN": "hunter2"},
    )

    folders = [path.parts[0] for path in pickles(".")]
    assert folders == ["around", "compiled", "function", "generator", "inner", "thread", "unselected"]
    assert only_report("inner")["step"] == only_report("around")["step"] == 0
    assert not any(b"hunter2" in path.read_bytes() for path in pickles("."))


@pytest.mark.cuda
def test_errors_that_bypass_the_observer_are_found_in_the_chain():
    run_on_cuda("""
        with contextlib.suppress(ValueError), tp.Probe(output="probe"), tp.step(), tp.watch_oom("exabyte"):
            try:
                torch.empty(1 << 61, dtype=torch.uint8, device="cuda")
            except RuntimeError as error:
                raise ValueError("a framework's wrapper") from error

        with contextlib.suppress(RuntimeError), tp.watch_oom("library"):
            held = take(100)
            with caught:
                too_much()
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

        with contextlib.suppress(RuntimeError), tp.watch_oom("wrapped"):
            try:
                too_much()
            except RuntimeError as error:
                raise RuntimeError(f"the step failed: {error}") from error

        with contextlib.suppress(RuntimeError), tp.watch_oom("host"):
            torch.empty(1 << 50)
    """)

    finding = only_report("exabyte")["findings"][0]
    assert (finding["kind"], finding["line"]) == ("oversized_request", line_of("1 << 61"))
    by_library = next(analyse_snapshot(path) for path in pickles("library") if path.stem.endswith(".2"))
    assert by_library["devices"][0]["oom"]["request_bytes"] is None
    assert (by_library["findings"][0]["certain"], by_library["findings"][0]["line"]) == (False, line_of("CUBLAS"))
    assert [len(pickles(folder)) for folder in ("probe", "library", "wrapped", "host")] == [0, 2, 1, 0]


@pytest.mark.cuda
@pytest.mark.parametrize(
    "finder",
    [
        """
        with tp.Probe(output="out") as probe:
            for _ in probe.steps(range(1000)):
                with caught:
                    too_much()
            for _ in range(1000):
                with caught, tp.step():
                    too_much()
            with tp.step():
                fatal()
        """,
        """
        for _ in range(1000):
            with caught, tp.watch_oom("out"):
                too_much()
        with tp.watch_oom("out"):
            fatal()
        """,
    ],
    ids=["probe", "watch_oom"],
)
def test_the_fatal_error_is_saved_after_a_thousand_caught_ones(finder):
    fatal = """
        def fatal():
            held = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
            torch.empty(1 << 41, dtype=torch.uint8, device="cuda")
    """
    done = python(script(PRELUDE, fatal, finder), cuda=True, code=1)

    devices = [analyse_snapshot(path)["devices"][0] for path in pickles("out")]
    (last,) = [device for device in devices if device["oom"]["request_bytes"] == 1 << 41]
    assert len(devices) <= 6
    assert (last["holders"][0]["line"], last["holders"][0]["bytes"]) == (line_of("held = torch"), 64 << 20)
    assert done.stderr.count("keeps running out of memory") == 1


@pytest.mark.cuda
def test_catching_the_error_frees_the_memory_at_once():
    run_on_cuda(
        """
        def forward():
            held = take(64)
            too_much()

        def bypass():
            held = take(64)
            torch.empty(1 << 61, dtype=torch.uint8, device="cuda")

        def backward():
            held = take(64)
            torch.zeros(1, device="cuda", requires_grad=True).expand(1 << 40)[:4].sum().backward()

        gc.disable()
        for attempt in (forward, bypass, backward) * 3:
            try:
                with tp.Probe(output="run", stats="never"), tp.step(), tp.watch_oom("out"):
                    attempt()
            except RuntimeError:
                pass
            assert torch.cuda.memory_allocated() < MIB, attempt
            assert not gc.isenabled()
        assert "torch._inductor" not in sys.modules and torch._inductor is not None
    """,
        fresh=True,
    )


@pytest.mark.cuda
def test_a_rewound_dump_matches_the_state_at_the_failure():
    run_on_cuda("""
        import random
        cap()
        torch.cuda.memory._record_memory_history(stacks="python")
        sizes, held = random.Random(0), []
        with caught, tp.watch_oom("at-failure"):
            while True:
                held += [take(sizes.choice([0.001, 0.5, 3, 12, 40]) * sizes.randint(1, 3)) for _ in range(3)]
                del held[sizes.randrange(len(held))]
        held.clear()
        torch.cuda.empty_cache()
        held = [take(7) for _ in range(20)]
        torch.cuda.memory._dump_snapshot("later.pickle")
    """)

    (truth,), (rewound,) = only_report("at-failure")["devices"], analyse_snapshot("later.pickle")["devices"]
    assert (rewound["reserved_bytes"], rewound["segments"]) == (truth["reserved_bytes"], truth["segments"])
    assert rewound["allocated_bytes"] == pytest.approx(truth["allocated_bytes"], rel=0.005)
    assert [(holder["line"], holder["count"]) for holder in rewound["holders"]] == [
        (holder["line"], holder["count"]) for holder in truth["holders"]
    ]


@pytest.mark.cuda
def test_a_leak_shows_across_calls_of_a_watched_step_function():
    run_on_cuda("""
        cap()
        kept, weights = [], [take(30) for _ in range(10)]

        @tp.watch_oom("out")
        def step():
            scratch = take(100)
            kept.append(torch.empty(20 * MIB, dtype=torch.uint8, device="cuda"))

        with caught:
            while True:
                step()
    """)

    finding = only_report("out")["findings"][0]
    assert (finding["kind"], finding["line"], finding["bytes_per_step"]) == ("leak", line_of("kept.append"), 20 << 20)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("fault", "env", "snapshots"),
    [
        ("pathlib.Path('out').touch()", {}, 0),
        ("del torch._C._cuda_attach_out_of_memory_observer", {}, 1),
        ("del torch._C._cuda_record_memory_history", {}, 1),
        ("del torch._C._cuda_memorySnapshot", {}, 0),
        ("", {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, 0),
    ],
    ids=["unwritable", "no-observer", "no-history", "no-snapshot", "cudaMallocAsync"],
)
def test_a_fault_of_ours_is_one_warning_and_the_error_comes_through(fault, env, snapshots):
    done = run_on_cuda(
        f"""
        {fault}
        with tp.Probe(output="run", stats="never") as probe, tp.watch_oom("out"):
            for step in probe.steps(range(20)):
                take(1)
                if step == 19:
                    too_much()
        """,
        env=env,
        code=1,
    )

    assert done.stderr.count("Training goes on") == 1, done.stderr
    assert "\ntorch.OutOfMemoryError: " in done.stderr
    assert "During handling" not in done.stderr
    assert len(pickles(".")) == snapshots
    if "touch" in fault:
        assert "oversized_request" in done.stderr


@pytest.mark.simulator
def test_only_the_jobs_own_device_is_touched_and_nothing_waits_for_it():
    run_on_cuda(
        """
        simulator = ctypes.CDLL(None)
        with caught, tp.Probe(output="run", stats="never", snapshot="2") as probe, tp.watch_oom("out"):
            assert not torch.cuda.is_initialized()
            torch.cuda.set_device(1)
            weights = take(100)
            for step in probe.steps(range(60)):
                take(1)
            assert not any(simulator.cudasim_calls(b"cuda%sSynchronize" % kind) for kind in (b"Device", b"Stream"))
            too_much()
        assert not simulator.cudasim_has_context(0)
        """,
        env={"CUDASIM_DEVICES": 2, "RANK": 1, "WORLD_SIZE": 2},
    )

    report = only_report("out")
    assert (report["rank"], report["findings"][0]["device"]) == (1, 1)
    assert report["devices"][0]["holders"][0]["bytes"] == 100 << 20
    assert report["devices"][0]["holders"][0]["file"].endswith("train.py")


@pytest.mark.cuda
def test_backward_fails_while_another_thread_allocates():
    done = run_on_cuda(
        """
        done = threading.Event()

        def allocate():
            while not done.is_set():
                take(1)

        with tp.watch_oom("out"):
            thread = threading.Thread(target=allocate)
            thread.start()
            with caught:
                torch.zeros(1, device="cuda", requires_grad=True).expand(1 << 40)[:4].sum().backward()
            done.set()
            thread.join()
        """,
        timeout=120,
    )

    assert only_report("out")["findings"][0]["line"] == line_of("backward()")
    assert "record_function.cpp" not in done.stderr  # one thread started the history, and another stopped it


def test_without_cuda_a_watch_does_nothing_and_compiles_away():
    source = """
        import inspect, pytest
        from torch._dynamo.testing import CompileCounter

        @tp.watch_oom("out")
        def double(x: int) -> int:
            with tp.watch_oom("out"):
                return x * 2

        counter = CompileCounter()
        compiled = torch.compile(double, backend=counter, fullgraph=True)
        for _ in range(2):
            with tp.watch_oom("elsewhere"):
                assert compiled(torch.ones(1)) == 2
            assert compiled(torch.ones(1)) == 2
        assert counter.frame_count == 1
        assert str(inspect.signature(double)) == "(x: int) -> int"

        error = torch.OutOfMemoryError("CUDA out of memory")
        with pytest.raises(torch.OutOfMemoryError) as raised, tp.watch_oom("out"):
            raise error
        assert raised.value is error and not torch.cuda.is_initialized()
        with pytest.raises(ValueError, match="takes a directory"):
            tp.watch_oom(double)
    """
    done = python(script(PRELUDE, source))

    assert "torchprobe" not in done.stderr
    assert not Path("out").exists()
