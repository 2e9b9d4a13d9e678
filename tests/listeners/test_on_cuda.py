"""Windows, timing and statistics on PyTorch's real CUDA code paths."""

import json
import statistics
from pathlib import Path

import pytest
from loops import MODEL, PHASES, PLAIN, captured_steps, captures, every_loop
from support import nvtx_ranges, python, report, rows, script, torchprobe, warnings_in

SIMULATOR = """
import ctypes, json, torchprobe as tp
sim = ctypes.CDLL(None)
def calls(*names): return [sim.cudasim_calls(name.encode()) for name in names]
SYNCS = "cudaDeviceSynchronize", "cudaStreamSynchronize", "cudaEventSynchronize"
"""


def printed(*sources, **options):
    return json.loads(python(script(MODEL, SIMULATOR, *sources), cuda=True, **options).stdout)


@pytest.mark.simulator
def test_known_device_work_lands_on_its_phase_with_no_synchronisation():
    work_ms = {"data": 20, "forward": 100, "backward": 200, "optimizer": 50}
    source = f"""
        held = torch.empty(8, device="cuda")
        with tp.Probe(output="run") as probe:
            for _ in probe.steps(range(10)):
                for phase, ms in {work_ms}.items():
                    with tp.span(phase): sim.cudasim_enqueue_us(ms * 1000)
        print(calls(*SYNCS))
    """
    assert printed(source) == [0, 0, 0]
    phases = report("run")["stages"]["train"]["phases"]
    assert {name: phases[name]["device_ms"] for name in work_ms} == pytest.approx(work_ms, rel=0.05)
    assert len(rows("run", "device")) == 10


@pytest.mark.simulator
def test_a_host_far_ahead_of_the_device_has_a_bounded_backlog_and_loses_no_step():
    source = """
        held = torch.empty(8, device="cuda")
        with tp.Probe(output="run") as probe:
            sim.cudasim_enqueue_us(4_000_000)
            for _ in probe.steps(range(20_000)):
                with tp.span("forward"): pass
        print(calls("cudaEventCreate", *SYNCS))
    """
    created, *syncs = printed(source)
    assert created <= 4096 + 20  # the timer's pool, and two for each step that is watched for syncs
    assert syncs == [0, 0, 0] and len(rows("run")) == 20_000
    # Each step that fits the backlog, at six events at most, has its device row. The first has no earlier work.
    timed = rows("run", "device")
    assert [row["step"] for row in timed[: 4096 // 6]] == list(range(4096 // 6)) and sum(
        timed[0]["device_ns"].values()
    ) < 1e9


@pytest.mark.simulator
def test_short_steps_take_few_events_and_still_place_work_that_is_in_no_phase():
    source = """
        held = torch.empty(8, device="cuda")
        with tp.Probe(output="run") as probe:
            for _ in probe.steps(range(600)):
                with tp.span("forward"): sim.cudasim_enqueue_us(2000)
                sim.cudasim_enqueue_us(1000)
                with tp.span("backward"): sim.cudasim_enqueue_us(3000)
                with tp.span("optimizer"): pass
                torch.cuda.synchronize() if _ % 20 == 19 else None
        print(calls("cudaEventRecord"))
    """
    [recorded], timed = printed(source), rows("run", "device")
    assert len(timed) == 600 and recorded < 8 * 600
    for part, ms in {"forward": 2, "other": 1, "backward": 3}.items():
        assert statistics.median(row["device_ns"][part] for row in timed) == pytest.approx(ms * 1e6, rel=0.1)
    assert statistics.median(row["queue_ns"]["backward"] for row in timed) > 10e6


@pytest.mark.simulator
def test_a_listeners_time_is_neither_the_hosts_nor_the_gpus():
    source = """
        class Slow(tp.Listener):
            def on_step_start(self, *_): time.sleep(0.05)
            on_step_end = on_phase = on_step_start
        held = torch.empty(8, device="cuda")
        with tp.Probe(output="run", listeners=[Slow()]) as probe:
            for _ in probe.steps(range(7)):
                with tp.span("forward"): pass
        print(0)
    """
    printed(source)
    assert statistics.median(sum(row["device_ns"].values()) for row in rows("run", "device")) < 25e6
    assert statistics.median(row["duration_ns"] for row in rows("run")) < 25e6 < rows("run")[-1]["probe_ns"] / 10


@pytest.mark.simulator
def test_a_failed_gpu_is_not_called_a_failure_of_ours():
    source = """
        held = torch.empty(8, device="cuda")
        with tp.Probe(output="run", stats="never") as probe:
            for step in probe.steps(range(9)):
                if step == 4: sim.cudasim_set_sticky_error(710)
        sys.stderr.flush(), os._exit(0)
    """
    [warning] = warnings_in(python(script(MODEL, SIMULATOR, source), cuda=True).stderr)
    assert "the GPU has failed in the job's earlier work" in warning and len(rows("run")) == 9


@pytest.mark.simulator
def test_the_profiler_starts_and_stops_once_per_window():
    source = """
        import contextlib
        held, counts = torch.empty(8, device="cuda"), []
        def loop(schedule, accumulate=1, ending=None, **options):
            before = calls("cudaProfilerStart", "cudaProfilerStop")
            with contextlib.suppress(KeyError, SystemExit), tp.Probe(capture=schedule, **options) as probe:
                for index in probe.steps(iter(range(16)), accumulate=accumulate):
                    if ending and index == 3:
                        if ending == "break": break
                        raise ending
            probe.close()
            counts.append([now - then for now, then in zip(calls("cudaProfilerStart", "cudaProfilerStop"), before)])
        loop("1:3"), loop("1:3", 4), loop("1:3,5,14:16"), loop("2:9", ending=KeyError), loop("2:9", ending=SystemExit)
        loop("2:9", ending="break"), loop("1:3", ranks=1), loop("2:9", start_step=5), loop("2:9", start_step=9)
        print(counts)
    """
    assert printed(source) == [[count, count] for count in (1, 1, 3, 1, 1, 1, 0, 1, 0)]


@pytest.mark.simulator
def test_only_the_ranks_own_device_is_touched():
    source = """
        with tp.Probe(capture="2", snapshot="3", stats="always", output="run") as probe:
            held = torch.empty(8, device="cuda:1")
            for _ in probe.steps(range(5)):
                with tp.span("forward"): held + 1
                time.sleep(0.3)
        print([sim.cudasim_has_context(device) for device in (0, 1)])
    """
    assert printed(source, env={"CUDASIM_DEVICES": 2}) == [0, 1]
    assert len(rows("run", "device")) == 5 and rows("run", "stats")[-1]["allocated_bytes"] == 512


@pytest.mark.cuda
def test_importing_and_constructing_do_nothing():
    pytest.importorskip("lightning")
    source = """
        import copy, pickle, signal, threading, lightning
        def state():
            patched = nn.Module.__call__, torch.autograd.backward, sys.excepthook, list(__import__("gc").callbacks)
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            return torch.cuda.is_initialized(), os.listdir(), threading.enumerate(), handlers, patched, dict(os.environ)
        before = state()
        import torchprobe as tp
        from torchprobe.adapters import fabric, lightning, plain
        options = dict(capture="1", trace="2", snapshot="3", ranges=True, listeners=[tp.Listener()])
        for make in (tp.Probe, fabric.ProbeCallback, lightning.ProbeCallback, lightning.ProbeProfiler):
            pickle.loads(pickle.dumps(copy.deepcopy(make(**options))))
        tp.span("a"), tp.capture(), tp.watch_oom("oom"), tp.step()
        assert state() == before and not before[0]
    """
    python(script(MODEL, source), cuda=True)


@pytest.mark.cuda
@pytest.mark.nsys
def test_operator_ranges_with_shapes_are_only_inside_the_window():
    path = script(
        MODEL,
        PLAIN,
        "train(dict(capture=tp.Nsight('never', record_shapes=True)))",
        "assert not torch.autograd._profiler_enabled()",
    )
    torchprobe("run", "--capture=3", "--output=run", path, cuda=True)
    linear = [found.name for found in nvtx_ranges(*captures()) if found.name.startswith("aten::linear")]
    assert len(linear) == 2 and "sizes = [[2, 4]" in linear[0] and captured_steps(*captures()) == [(3, PHASES)]


@pytest.mark.cuda
def test_operator_ranges_give_way_to_other_profilers():
    source = """
        options = dict(capture=tp.Nsight("2:4", emit_nvtx=True), stats="never")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as mine:
            train(options)
        assert sum(event.name == "aten::linear" for event in mine.events()) == 24
        train(dict(options, trace="3:6"))
    """
    warnings = warnings_in(python(script(MODEL, PLAIN, source), cuda=True).stderr)
    assert sum("is skipped" in warning for warning in warnings) == 2


FAKE_NVML = """
import pynvml, types
def find(uuid):
    if uuid != f"{prefix}-{torch.cuda.get_device_properties(1).uuid}":
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
    return "second"
def utilisation(gpu):
    if prefix == "MIG": raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return types.SimpleNamespace(gpu=0)
pynvml.nvmlInit, pynvml.nvmlDeviceGetHandleByUUID, pynvml.nvmlDeviceGetUtilizationRates = int, find, utilisation
pynvml.nvmlDeviceGetPowerUsage = {"second": 250_500}.get
pynvml.nvmlDeviceGetTemperature = lambda gpu, sensor: 61
"""


@pytest.mark.simulator
@pytest.mark.parametrize("prefix", ["GPU", "MIG"])
def test_statistics_come_from_the_right_gpu_and_leave_the_peak_alone(prefix):
    source = """
        torch.cuda.set_device(1)
        torch.empty(2**20, device="cuda")
        with tp.Probe(stats="1", output="run") as probe:
            for _ in probe.steps(range(3)): held = torch.empty(128, device="cuda")
        print(torch.cuda.max_memory_allocated())
    """
    assert printed(f"prefix = {prefix!r}", FAKE_NVML, source, env={"CUDASIM_DEVICES": 2}) == 4 * 2**20
    start, end = rows("run", "stats")
    assert end.pop("rss_bytes") > 10**8 and end.pop("cpu_percent") >= 0 and start["at"] == "start"
    assert end == {
        **{"format": 1, "stage": "train", "step": 1, "at": "end", "alloc_retries": 0},
        **{"allocated_bytes": 512, "reserved_bytes": 22 * 2**20, "peak_bytes": 4 * 2**20},
        **{"gpu_power_watts": 250.5, "gpu_temperature_celsius": 61},
        **({"gpu_utilization_percent": 0} if prefix == "GPU" else {}),
    }


@pytest.mark.cuda
@every_loop
def test_every_loop_has_device_times_and_memory(loop):
    python(script(MODEL, loop, "train(dict(output='run', snapshot='4'))"), cuda=True)
    assert [row["step"] for row in rows("run", "device")] == list(range(12))
    assert set(rows("run", "device")[-1]["device_ns"]) >= PHASES and rows("run")[-1]["allocated_bytes"] > 0
    assert Path("run/rank0/snapshot-train-4.pickle").exists()
