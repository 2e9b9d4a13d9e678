"""What the simulator cannot show."""

import shutil
import subprocess
from pathlib import Path

import pytest
from loops import MODEL, PLAIN, captured_steps, captures
from support import command, environment, python, report, rows, script, torchprobe, warnings_in

pytestmark = pytest.mark.gpu


def test_device_time_agrees_with_a_synchronised_clock():
    source = """
        import torchprobe as tp
        def spin(): torch.cuda._sleep(100_000_000)
        held = torch.ones(8, device="cuda")
        with tp.Probe(output="run") as probe:
            for _ in probe.steps(range(10)):
                with tp.span("backward"): spin()
        start = time.perf_counter()
        spin(), torch.cuda.synchronize()
        print((time.perf_counter() - start) * 1000)
    """
    expected = float(python(script(MODEL, source)).stdout)
    assert report("run")["stages"]["train"]["phases"]["backward"]["device_ms"] == pytest.approx(expected, rel=0.1)


def test_nvml_finds_this_gpu():
    python(script(MODEL, PLAIN, "train(dict(output='run', stats='5'))"))
    assert rows("run", "stats")[-1]["gpu_temperature_celsius"] > 0


def test_a_cuda_graph_is_captured_and_replayed_inside_steps():
    source = """
        import torchprobe as tp
        total, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
        with tp.Probe(output="run", stats="always") as probe:
            for step in probe.steps(range(8)):
                if step == 2:
                    with torch.cuda.graph(graph), tp.span("forward"): total += 1
                elif step > 2:
                    with tp.span("forward"): graph.replay()
        assert total.item() == 5
    """
    assert not warnings_in(python(script(MODEL, source)).stderr)
    assert [row["step"] for row in rows("run", "device")] == [0, 1, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_gives_the_same_loss(mode):
    compiled = f"eager = make_model\ndef make_model(): return torch.compile(eager(), mode={mode!r}, fullgraph=True)"
    python(script(MODEL, compiled, PLAIN, "assert train(dict(snapshot='6')) == train(None)"))


def test_running_out_with_expandable_segments_names_the_leak():
    source = """
        import torchprobe as tp
        torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.get_device_properties(0).total_memory)
        with tp.Probe(output="run") as probe:
            kept = [torch.empty(2**22, device="cuda") for _ in probe.steps(range(1000))]
    """
    python(script(MODEL, source), env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, code=1)
    assert report(*Path("run/rank0").glob("oom*.pickle"))["findings"][0]["kind"] == "leak"


@pytest.mark.nsys
def test_our_captures_hold_the_kernels_of_backward():
    torchprobe("run", "--capture=3:5", "--output=run", script(MODEL, PLAIN, "train({})"))
    assert {found["name"]: found["kernels"] for found in report(*captures())["ranges"]}["backward"] > 0


@pytest.mark.nsys
def test_the_users_nsys_follows_cuda_profiler_start_and_stop():
    nsys = [shutil.which("nsys"), "profile", "-c", "cudaProfilerApi", "--capture-range-end=stop", "-o", "own"]
    job = command(script(MODEL, PLAIN, "train(dict(capture='3:5'))"))
    subprocess.run([*nsys, *job], env=environment(), check=True)
    assert [number for number, _ in captured_steps("own.nsys-rep")] == [3, 4]
