"""Each job that runs out of memory is given the remedy that makes it fit."""

import importlib.util

import pytest
import remedy_jobs
from support import made_once, python

from torchprobe.report import snapshot_text

pytestmark = pytest.mark.simulator

HAS_TRAINER = all(map(importlib.util.find_spec, ("transformers", "accelerate")))
NAMES = [name for name, job in remedy_jobs.JOBS.items() if HAS_TRAINER or job.remedy != "eval_accumulation"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def make(folder):
        python(remedy_jobs.__file__, folder, *NAMES, cuda=True, cwd=folder, env={"CUDASIM_MEMORY_MB": 2048})

    return made_once(tmp_path_factory, "remedies", make)


@pytest.mark.parametrize("gpu", remedy_jobs.GPUS)
@pytest.mark.parametrize("name", NAMES)
def test_the_remedy_is_the_one_that_makes_the_job_fit(runs, name, gpu):
    job, report = remedy_jobs.JOBS[name], remedy_jobs.last_report(runs / name / gpu)
    main, (device,), text = report["findings"][0], report["devices"], snapshot_text.render(report)

    assert main["remedy"] == job.remedy, text
    assert (runs / name / "fitted").exists()
    assert (job.kept_by or "") in main.get("kept_by", ""), text
    assert main["frees_bytes"] > 0
    assert sum(device["categories"].values()) == device["allocated_bytes"]
    assert len(text.splitlines()) <= 16, text


def test_the_message_gives_the_evidence(runs):
    def main(name):
        return remedy_jobs.last_report(runs / name / "empty")["findings"][0]

    assert "shape [4, 3000, 128], against the usual [4, 10" in main("one_long_sequence")["message"]
    assert "the loss's logits" in main("logits")["message"]
    assert "an upper bound" in main("logits")["action"]
    assert "accumulation" not in str(main("large_validation_batch"))
    assert "FSDP" not in str(main("small_model_with_a_huge_batch"))
    assert main("outputs_of_a_trainer")["kept_by_description"].startswith("`self.outputs`, a list of ")


@pytest.mark.skipif(not HAS_TRAINER, reason="needs transformers")
def test_under_a_trainer_the_holders_are_not_the_line_that_starts_it(runs):
    (device,) = remedy_jobs.last_report(runs / "predictions_reduced" / "empty")["devices"]

    assert device["oom"]["function"] == "evaluate_with_trainer"
    assert device["holders"][0]["file"].endswith("trainer_pt_utils.py")
    assert "evaluate_with_trainer" not in [holder["function"] for holder in device["holders"]]
