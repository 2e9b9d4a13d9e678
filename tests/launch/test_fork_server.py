"""The tests' own way of starting programs is quick where it should be, and faithful."""

import importlib
from importlib.util import find_spec

import pytest
from support import has_gpu, python, script

WAS_FORKED = "import sys; print('torch' in sys.modules, 'torchprobe' in sys.modules); import torch"


def test_a_script_is_forked_whatever_pytest_has_imported():
    if has_gpu():
        pytest.skip("CUDA does not survive a fork")
    for module in filter(find_spec, ("torch._dynamo", "lightning", "transformers", "torch_geometric")):
        importlib.import_module(module)
    assert python(script(WAS_FORKED)).stdout == "True False\n"


def test_a_forked_script_starts_and_ends_as_a_fresh_one():
    path = script("import os, sys, torch", "print(sys.argv, sys.path, sorted(vars()), os.getcwd(), input())", "1 / 0")
    forked, fresh = (python(path, "-x", input="typed", code=1, fresh=fresh) for fresh in (False, True))
    assert forked.stdout == fresh.stdout and forked.stderr.endswith(fresh.stderr.partition("\n")[2])
