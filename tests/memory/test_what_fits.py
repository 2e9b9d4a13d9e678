"""From one healthy run: what the memory is, and the largest batch."""

import json

import pytest
import sized_jobs
from scenarios import run_on_cuda
from support import made_once, python

from torchprobe.analysis.snapshot.gpu_memory import gpu_memory
from torchprobe.report.snapshot_run import gpu_memory_lines, gpu_memory_tables
from torchprobe.rundir.layout import rank_folders


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def make(folder):
        python(sized_jobs.__file__, folder, cuda=True, cwd=folder, env={"CUDASIM_MEMORY_MB": 4096})

    return made_once(tmp_path_factory, "sized", make)


@pytest.mark.cuda
@pytest.mark.parametrize("name", sized_jobs.MODELS)
def test_the_named_batch_fits_and_is_most_of_the_largest(runs, name):
    memory, truth = gpu_memory(rank_folders(runs / name)), json.loads((runs / name / "truth.json").read_text())

    assert memory["batch_size"] == sized_jobs.MODELS[name][1]
    assert truth["named_batch_fits"]
    assert memory["largest_batch"] >= 0.75 * truth["largest_batch"]
    assert sum(memory["categories"].values()) == memory["peak_bytes"] <= truth["peak_bytes"]


@pytest.mark.cuda
def test_activations_are_shown_by_module_with_like_layers_folded(runs):
    memory = gpu_memory(rank_folders(runs / "on_a_full_gpu"))

    modules = {row["module"]: row["bytes"] for row in memory["modules"]}
    assert {"blocks.*.attn", "blocks.*.mlp", "blocks.*.norm"} <= set(modules)
    assert modules["blocks.*.mlp"] == 4 * 2 * (4 * 128 * 256 * 4)  # the output of each ReLU in each block
    assert sum(modules.values()) == memory["categories"]["activations"]
    assert f"A batch of {memory['largest_batch']} would fit" in gpu_memory_lines(memory)[1]
    assert len(gpu_memory_tables(memory)) == 3


@pytest.mark.cuda
def test_a_damaged_table_gives_less_and_never_an_error(runs, tmp_path):
    (table,) = (runs / "mlp").glob("rank0/memory.*.jsonl")
    (folder := tmp_path / "run/rank0").mkdir(parents=True)
    (folder / "steps.0.jsonl").touch()

    def read(text):
        (folder / table.name).write_text(text)
        return gpu_memory(rank_folders(folder.parent))

    whole = table.read_text()
    assert read(whole + '{"profile": {"sta') == read(whole) is not None
    assert read(whole.replace('"events":', '"events":0,"was":')) is read("[]\n\x00\n") is read("") is None


@pytest.mark.cuda
def test_categories_agree_with_memtracker_and_savings_with_the_real_changes():
    run_on_cuda("""
        import pytest
        from torch import nn
        from torch.distributed._tools.mem_tracker import MemTracker
        from torch.utils.checkpoint import checkpoint
        from torchprobe.analysis.snapshot.gpu_memory import gpu_memory
        from torchprobe.rundir.layout import rank_folders

        def transformer():
            layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
            return nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)

        def mlp():
            blocks = ((nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(8))
            return nn.Sequential(*(nn.Sequential(*layers) for layers in blocks))

        def step(checkpointed=False, bf16=False):
            with torch.autocast("cuda", torch.bfloat16, enabled=bf16):
                hidden = torch.empty(32, 128, 256, device="cuda")
                for block in getattr(model, "layers", model) if checkpointed else [model]:
                    hidden = checkpoint(block, hidden, use_reentrant=False) if checkpointed else block(hidden)
                loss = hidden.mean()
            del hidden
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        def peak(**change):
            torch.cuda.reset_peak_memory_stats()
            step(**change)
            return torch.cuda.max_memory_allocated()

        for make in (transformer, mlp):
            model = make().cuda()
            optimizer = torch.optim.Adam(model.parameters())
            with tp.Probe(output=make.__name__, stats="never") as probe:
                for _ in probe.steps(range(8)):
                    step()
            ours = gpu_memory(rank_folders(pathlib.Path(make.__name__)))
            tracker = MemTracker()
            tracker.track_external(model, optimizer)
            with tracker:
                step()
            theirs = tracker.get_tracker_snapshot("peak")[torch.device("cuda:0")]
            pairs = {"parameters": "Parameter", "gradients": "Gradient", "optimizer": "Optstate"}
            for category, kind in {**pairs, "activations": "Activation", "temporaries": "Temp"}.items():
                error = abs(ours["categories"][category] - theirs[kind]) / theirs["Total"]
                print(make.__name__, category, ours["categories"][category], theirs[kind], error)
                assert error <= 0.02, (category, ours["categories"], theirs)

            real = {"checkpoint_activations": peak() - peak(checkpointed=True), "bf16": peak() - peak(bf16=True)}
            print(real, ours["savings"])
            assert {key: ours["savings"][key] for key in real} == pytest.approx(real, rel=0.25)
    """)
