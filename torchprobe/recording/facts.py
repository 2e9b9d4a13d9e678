"""Makes what a user's listener put into `step.facts` fit a row. An odd value costs only itself."""

from typing import Any

import orjson
import torch

from torchprobe.events import Step
from torchprobe.log import let_signals_through, warn_once

_OWN_KEYS = frozenset(
    ("format", "stage", "step", "start_us", "duration_ns", "gap_ns", "probe_ns", "host_ns", "spans", "events")
) | {"pauses_ns", "trial"}
_MAX_TENSOR_ELEMENTS = 1000
_JSON_OPTIONS = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY


def settle_facts(step: Step) -> None:
    """Copy each value as it is now, so that the row keeps no tensor alive and sees no later change."""
    settled: dict[str, Any] = {}
    for key, value in step.facts.items():
        try:
            if key in _OWN_KEYS:
                raise ValueError("the row has a key of that name")
            settled |= orjson.loads(orjson.dumps({key: value}, _plain, _JSON_OPTIONS))
        except (TypeError, ValueError) as error:
            let_signals_through(error.__cause__ or error)
            warn_once(f"step.facts[{key!r}] is left out of the run directory: {error.__cause__ or error}.")
    step.facts = settled


def _plain(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value.tolist() if type(value).__module__ == "numpy" else repr(value)
    if not value.is_cpu:
        raise ValueError("reading a GPU tensor would wait for the GPU; store its .item()")
    if value.numel() > _MAX_TENSOR_ELEMENTS:
        raise ValueError(f"a tensor may have at most {_MAX_TENSOR_ELEMENTS:,} elements")
    return value.tolist()
