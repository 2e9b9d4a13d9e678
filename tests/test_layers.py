"""Imports point down the list of layers and form no circle, lazy and type-only imports included."""

import ast
import graphlib

import pytest
from support import ROOT, python

SOURCES = sorted([*(ROOT / "torchprobe").rglob("*.py"), *(ROOT / "adapters").glob("*.py")])
FRAMEWORKS = {"lightning", "pytorch_lightning", "lightning_fabric", "transformers", "torch_geometric"}
FEATURES = {"memory", "nsight", "publish", "listeners", "lines", "liveness"}
LAYERS = [
    {"", "__main__"},
    {"cli", "launch"},
    {"adapters"},
    {"adapter", "hooked_steps"},
    {"probe"},
    {"hooks"},
    FEATURES,
    {"recording"},
    {"report"},
    {"analysis"},
    {"rundir"},
    {"options", "schedule", "events", "errors", "log", "common"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}


def module_name(path):
    """Without the package's own name, which is the empty string."""
    parts = [part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"]
    return ".".join(parts[parts[0] == "torchprobe" :])


MODULES = {module_name(path): path for path in SOURCES}


def names_imported(path):
    package = ["torchprobe", *filter(None, module_name(path.with_name("__init__.py")).split("."))]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (argument.value for argument in node.args if isinstance(argument, ast.Constant))


def modules_imported(path):
    for name in names_imported(path):
        if top(name) == "torchprobe":
            name = name.removeprefix("torchprobe").lstrip(".")
            yield name if name in MODULES else name.rpartition(".")[0]


def top(name):
    return name.partition(".")[0]


def test_there_is_no_import_circle():
    graph = {name: set(modules_imported(path)) - {name} for name, path in MODULES.items()}
    assert "recording.timeline" in graph["probe"] and "analysis.kinds" in graph["report.commands"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("module", MODULES)
def test_imports_point_down(module):
    ours = {top(name) for name in modules_imported(MODULES[module])} - {top(module)}
    outside = set(map(top, names_imported(MODULES[module])))
    assert not {name for name in ours if DEPTH[name] < DEPTH[top(module)]}
    assert not (top(module) in FEATURES and ours & FEATURES)
    assert top(module) == "adapters" or not outside & FRAMEWORKS
    assert top(module) not in ("analysis", "report", "rundir") or not outside & {"torch", "nvtx"}


@pytest.mark.parametrize("feature", sorted(FEATURES))
def test_built_in_listeners_use_only_the_public_api(feature):
    inner = {f"recording.{name}" for name in ("run", "timeline", "dispatch", "open_step", "recorder", "inspections")}
    for path in (ROOT / "torchprobe" / feature).glob("*.py"):
        assert not inner & set(modules_imported(path)), path
        assert "run.timeline" not in path.read_text(), path


def test_the_top_folder_is_small():
    assert len([path for path in (ROOT / "torchprobe").iterdir() if path.is_file()]) <= 12


def test_help_and_reports_do_not_import_torch():
    for arguments in (["--help"], ["run", "--help"], ["report", ROOT / "tests/stored/format-1", "--html", "page.html"]):
        assert " torch\n" not in python("-X", "importtime", "-m", "torchprobe", *arguments).stderr
