"""Imports point one way: cli and launch, then adapters, then the core, then reports, then analysis."""

import ast

import pytest
from support import ROOT, python

SOURCES = sorted([*(ROOT / "torchprobe").rglob("*.py"), *(ROOT / "adapters").glob("*.py")])
FRAMEWORKS = ("lightning", "pytorch_lightning", "lightning_fabric", "transformers", "torch_geometric")
SHARED = ("errors", "rundir", "events", "common")


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("torchprobe.")


def imports_of(path):
    """Ours without the package's name. Those that only a type checker reads do not count."""
    pending = [ast.parse(path.read_text())]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ["torchprobe", *module_name(path).split(".")[: -node.level]] if node.level else []
            yield from (".".join(filter(None, [*package, node.module, alias.name])) for alias in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            pending += ast.iter_child_nodes(node)


def within(name, *packages):
    return any(name == package or name.startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize("path", SOURCES, ids=module_name)
def test_imports_point_one_way(path):
    module, imported = module_name(path), set(imports_of(path))
    ours = {name.removeprefix("torchprobe.") for name in imported if within(name, "torchprobe")}

    def found(names, *packages):
        return {name for name in names if within(name, *packages)}

    if not within(module, "cli", "__main__", "launch"):
        assert not found(ours, "cli", "launch")
        if not within(module, "adapters"):
            assert not found(ours, "adapters")
    if not within(module, "adapters"):
        assert not found(imported, *FRAMEWORKS)
    if within(module, "analysis", "report"):
        assert not found(imported, "torch", "nvtx")
        assert ours == found(ours, "analysis", *SHARED, *["report", "__version__"] * within(module, "report"))
    if within(module, "listeners") and module != "listeners.defaults":
        assert not found(ours, "listeners")


def test_help_and_reports_do_not_import_torch():
    for arguments in (["--help"], ["run", "--help"], ["report", ROOT / "tests/stored/format-1", "--html", "page.html"]):
        assert " torch\n" not in python("-X", "importtime", "-m", "torchprobe", *arguments).stderr
