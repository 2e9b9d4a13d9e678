"""Keeps our imports and the script's apart where a module beside the script has the name of one that we use.

A user's `csv.py` has to be what the script gets for `import csv`, and must not be run by an import of ours.
"""

import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import BuiltinImporter, FrozenImporter, PathFinder
from types import ModuleType

# The packages that we import, and theirs. torch, numpy and the frameworks are absent, since we need the job's own.
_OUR_PACKAGES = (
    *("click", "fsspec", "jinja2", "lz4", "markdown_it", "markupsafe", "mdurl", "msgspec", "nvtx"),
    *("orjson", "psutil", "pygments", "pynvml", "rich", "wrapt"),
)

script_folder = ""
clashes: set[str] = set()
"""The top-level names that mean one module to the script and another to us."""
_set_aside: dict[str, ModuleType] = {}


def give_names_to_script(folder: str) -> None:
    """Call this when our start-up is over. `folder` is the first entry of the script's `sys.path`."""
    global script_folder
    script_folder = folder
    loaded = list(sys.modules)
    # What Python had loaded by the end of `site` is loaded under plain `python` too.
    pythons_own = loaded[: loaded.index("site")] if "site" in loaded else ()
    names = {*sys.stdlib_module_names, *_OUR_PACKAGES}.difference(pythons_own, ["site"])
    entries = os.listdir(folder) if os.access(folder, os.R_OK) and os.path.isdir(folder) else ()
    clashes.update(filter(_is_the_scripts, names.intersection(entry.partition(".")[0] for entry in entries)))
    _set_aside.update(_take_clashing_modules())


def _is_the_scripts(name: str) -> bool:
    spec = PathFinder.find_spec(name, [script_folder])
    comes_before_the_path = BuiltinImporter.find_spec(name) or FrozenImporter.find_spec(name)
    if not (spec and spec.origin) or comes_before_the_path:  # a folder with no __init__.py comes last
        return False
    return spec.origin != getattr(sys.modules.get(name), "__file__", None)


def _take_clashing_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in clashes}


@contextmanager
def own_imports() -> Iterator[None]:
    """Inside this block, a name that clashes means our module."""
    if not clashes:
        yield
        return
    scripts_modules, path = _take_clashing_modules(), sys.path[:]
    sys.modules.update(_set_aside)
    sys.path.sort(key=lambda entry: isinstance(entry, str) and os.path.abspath(entry) == script_folder)
    try:
        yield
    finally:
        sys.path[:] = path
        _set_aside.update(_take_clashing_modules())
        sys.modules.update(scripts_modules)


def call_in_new_worker(folder: str, pickled_function: bytes) -> None:
    """Import and call a function of ours in a spawned worker that has not yet loaded the script."""
    path = sys.path[:]
    sys.path[:] = filter(None, path)  # the empty entry is the working directory
    try:
        function = pickle.loads(pickled_function)
    finally:
        sys.path[:] = path
    give_names_to_script(folder)
    function()
