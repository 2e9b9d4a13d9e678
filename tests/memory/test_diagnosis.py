"""The diagnosis of a job that dies: its evidence with the history off, and where it is printed."""

import re
from pathlib import Path

import pytest
from scenarios import PRELUDE, line_of, run_on_cuda
from support import python, script, torchprobe

from torchprobe.analysis.snapshot import analyse_snapshot
from torchprobe.report import snapshot_html, snapshot_text

MIB = 1 << 20


def only_report(folder):
    (path,) = Path(folder).rglob("oom*.pickle")
    return analyse_snapshot(path)


@pytest.mark.cuda
def test_a_sudden_error_on_a_full_gpu_has_the_holders_that_stacks_would_give():
    run_on_cuda("""
        from torch import nn
        cap()
        ballast = take(850)

        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.up, self.down = nn.Linear(64, 256), nn.Linear(256, 64)

            def forward(self, x):
                scores = (x @ x.mT).softmax(-1)
                wide = self.up(scores @ x).relu()
                return x + self.down(wide)

        def train(folder, sudden, **options):
            with caught, tp.Probe(output=folder, stats="never", **options) as probe:
                model = nn.Sequential(Block(), Block(), Block()).cuda()
                optimizer = torch.optim.SGD(model.parameters())
                for step in probe.steps(range(240)):
                    length = 900 if (step, sudden) == (237, "long") else 200
                    loss = model(torch.empty(16, length, 64, device="cuda")).sum()
                    if (step, sudden) == (237, "large"):
                        take(400)
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()

        for sudden in ("long", "large"):
            train(f"{sudden}-matched", sudden, inspect="3")
            train(f"{sudden}-recorded", sudden, memory=tp.Memory(stacks="python"))
    """)

    for sudden, kind, remedy in (
        ("long", "working_set", "cap_batch"),
        ("large", "oversized_request", "work_in_chunks"),
    ):
        matched, recorded = only_report(f"{sudden}-matched"), only_report(f"{sudden}-recorded")
        for report in (matched, recorded):
            main = report["findings"][0]
            assert (main["kind"], main["remedy"], main["step"]) == (kind, remedy, 237), snapshot_text.render(report)
            assert main["line"] == recorded["findings"][0]["line"]
        (device,), (truth,) = matched["devices"], recorded["devices"]
        assert device["entries"] == 0
        held, really_held = ({row["line"]: row["bytes"] for row in one["holders"]} for one in (device, truth))
        for line in map(line_of, ("scores = ", "wide = ", "self.down(wide)")):
            assert held[line] == pytest.approx(really_held[line], abs=4 * MIB), snapshot_text.render(matched)
        assert device["categories"] == pytest.approx(truth["categories"], abs=4 * MIB)
    for folder in ("long-matched", "long-recorded"):
        assert "train 237" in snapshot_html.oom_evidence(next(Path(folder).rglob("oom*.pickle")))


@pytest.mark.cuda
@pytest.mark.parametrize("way", ["with tp.Probe(), tp.step():", "with tp.watch_oom():", "run"])
def test_the_diagnosis_is_last_and_below_the_traceback(way):
    source = f"""
        {"if True:" if way == "run" else way}
            torch.nn.Linear(8, 8).cuda()(torch.empty(8, device="cuda")).sum().backward()
            too_much()
    """
    path = script(PRELUDE, source)
    done = torchprobe("run", path, cuda=True, code=1) if way == "run" else python(path, cuda=True, code=1)

    before, diagnosis = done.stderr.split("torchprobe: CUDA ran out of memory")
    assert "torch.OutOfMemoryError" in before
    assert all(line.startswith("  ") for line in diagnosis.splitlines()[1:])
    assert Path(re.fullmatch(r"  More +torchprobe report (\S+) .*", diagnosis.splitlines()[-1])[1]).exists()


@pytest.mark.cuda
def test_a_first_step_that_could_not_fit_is_not_called_fragmentation():
    run_on_cuda("""
        from torch import nn
        cap()
        model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(10))).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        with caught, tp.Probe(output="run"), tp.step():
            scratch = [take(5) for _ in range(96)]
            del scratch[::2]
            model(torch.empty(4096, 2048, device="cuda")).sum().backward()
    """)

    main, *others = only_report("run")["findings"]
    assert (main["kind"], [finding["kind"] for finding in others]) == ("working_set", ["fragmentation"])
    assert main["needed_bytes"] > 1024 * MIB


@pytest.mark.simulator
def test_errors_of_libraries_graphs_and_a_gpu_that_is_full_at_the_start():
    run_on_cuda(
        """
        simulator = ctypes.CDLL(None)
        with contextlib.suppress(RuntimeError), tp.watch_oom("full"):
            torch.cuda.init()
            simulator.cudasim_set_sticky_error(2)  # with no room for a context, every call fails in this way
            take(1)
        simulator.cudasim_set_sticky_error(0)

        weights = torch.empty(100 * MIB, dtype=torch.uint8, device="cuda:1")
        for folder, message in (
            ("nccl", "NCCL error: ncclUnhandledCudaError. Last error: Failed to CUDA calloc 10485760 bytes"),
            ("cufft", "cuFFT error: CUFFT_ALLOC_FAILED"),
            ("rocm", "HIP error: out of memory"),
        ):
            torch.cuda.empty_cache()
            with contextlib.suppress(RuntimeError), tp.watch_oom(folder):
                raise RuntimeError(message)

        with caught, tp.watch_oom("capture"), torch.cuda.stream(torch.cuda.Stream()):
            take(800)
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            try:
                take(400)
            finally:
                graph.capture_end()

        del graph
        torch.cuda.empty_cache()
        with caught, tp.watch_oom("pool"):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                take(700).zero_()
            take(500)
        """,
        env={"CUDASIM_DEVICES": 2},
    )

    assert only_report("full")["findings"][0]["kind"] == "external_memory"
    assert [only_report(folder)["findings"][0]["device"] for folder in ("nccl", "cufft", "rocm")] == [1, 1, 1]
    assert only_report("capture")["findings"][0]["remedy"] == "empty_cache"
    assert only_report("pool")["findings"][0]["remedy"] == "share_pool"


@pytest.mark.gpu
def test_a_real_gpus_libraries_and_graphs():
    run_on_cuda("""
        from torch import nn
        from torchprobe.analysis.snapshot.gpu_memory import gpu_memory
        from torchprobe.rundir.layout import rank_folders
        cap()

        def train(batch, steps=iter):
            model = nn.Sequential(*(nn.Conv2d(32, 32, 3, padding=1) for _ in range(8))).cuda()
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            for images in steps([torch.zeros(batch, 32, 64, 64)] * 8):
                with torch.autocast("cuda", torch.bfloat16):
                    model(images.cuda()).mean().backward()
                optimizer.step()
                optimizer.zero_grad()

        with tp.Probe(output="cudnn") as probe:
            train(32, probe.steps)
        torch.cuda.empty_cache()
        largest = gpu_memory(rank_folders(pathlib.Path("cudnn")))["largest_batch"]
        train(largest)
        torch.cuda.empty_cache()
        with caught:
            train(int(largest / 0.7))
            raise AssertionError(f"{largest} is far too small")

        torch.cuda.empty_cache()
        with caught, tp.watch_oom("graph"):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                take(700).zero_()
            take(500)
    """)

    assert only_report("graph")["findings"][0]["remedy"] == "share_pool"
