"""The manual's code runs, and its links lead somewhere."""

import re
import shlex

import pytest
from loops import MODEL, UNEDITED
from support import ROOT, python, script, torchprobe, warnings_in

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

# What the pages take for granted.
GIVEN = """
import torchprobe as tp
class Model(nn.Linear):
    def forward(self, batch): return super().forward(batch.to(self.weight.device)).square().mean()
model, dataset = Model(4, 1).to(device), torch.utils.data.Subset(torch.randn(240, 4), range(240))
optimizer, loader = torch.optim.SGD(model.parameters(), lr=0.01), DataLoader(dataset, batch_size=2)
with tp.Probe(output="run") as probe:
    list(probe.steps(range(3)))
"""
GIVEN_FOR_FRAMEWORKS = """
import lightning, transformers
class Task(lightning.LightningModule):
    def training_step(self, batch): return self.model(batch)
    def configure_optimizers(self): return optimizer
task = Task(); task.model = Model(4, 1)
language_model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(8, (40, 4))]
arguments = transformers.TrainingArguments("out", report_to=[])
"""


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page):
    given = [MODEL, GIVEN]
    if page.name == "frameworks.md":
        pytest.importorskip("lightning"), pytest.importorskip("transformers")
        given.append(GIVEN_FOR_FRAMEWORKS)
    # Relaunching needs nsys, and has a test of its own.
    code = [block for block in blocks(page) if "relaunch_under_nsys" not in block]
    stderr = python(script(*given, *code), env={"CUDA_VISIBLE_DEVICES": ""}).stderr
    assert not [warning for warning in warnings_in(stderr) if "failed" in warning or "no steps" in warning]


RUN_COMMANDS = sorted(
    {found for page in PAGES for found in re.findall(r"^ {4}torchprobe (run .*?train\.py)", page.read_text(), re.M)}
)


# The launchers' commands ask for eight GPUs, and have tests of their own.
LAUNCHERS = re.compile("torchrun|accelerate|deepspeed|distributed")


@pytest.mark.nsys
@pytest.mark.parametrize("command", [command for command in RUN_COMMANDS if not LAUNCHERS.search(command)])
def test_a_command_runs(command):
    script(MODEL, UNEDITED.replace("(12)", "(20)"))
    assert "20 train steps" in torchprobe(*shlex.split(command)).stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readmes_first_command_finds_the_line_that_it_shows():
    [command] = re.findall(r"&& torchprobe run (.*)", (ROOT / "README.md").read_text())
    [shown] = re.findall(r"slow_line: \S+", (ROOT / "README.md").read_text())
    assert shown in torchprobe("run", ROOT / command, env={"CUDA_VISIBLE_DEVICES": ""}).stderr
