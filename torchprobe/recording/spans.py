"""`tp.span` and `tp.mark`. There is one cached span for each name, so that using one again makes nothing."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, overload

from torch.compiler import is_dynamo_compiling

from torchprobe.common.torch_private import never_compiled
from torchprobe.errors import OptionError
from torchprobe.events import MAX_SPAN_NAMES, PHASES
from torchprobe.recording import ranges
from torchprobe.recording.pauses import CHECKPOINT
from torchprobe.recording.ranges import Category, Color, Payload
from torchprobe.recording.span_kinds import Checkpoint, Phase, Span, note_checkpoint
from torchprobe.recording.state import now

_cache: dict[Any, Span] = {}
"""By name for a span that has nothing else, and otherwise by name, domain, colour and category."""


def _text(value: object) -> str:
    text = str(getattr(value, "value", value))  # an Enum gives its value
    return text.encode(errors="replace").decode()


@never_compiled
def _make(name: object, domain: object, color: Color, category: Category) -> Span:
    key = name if domain is None and color is None and category is None else (name, domain, color, category)
    if made := _cache.get(key):
        return made
    try:
        ranges.color_number(color)
    except TypeError, ValueError:
        raise OptionError(f"color={color!r} is not a colour. Write one like 'green', '#008000' or 0x008000.") from None
    text, domain_text = _text(name), None if domain is None else _text(domain)
    kind = Phase if text in PHASES else Checkpoint if domain_text == CHECKPOINT else Span
    if len(_cache) >= MAX_SPAN_NAMES:
        _cache.clear()
    made = _cache[key] = kind(text, domain_text, color, category)
    return made


def _own_phase(name: str) -> Phase:
    """Our own hooks use these outside compiled code only, so making them on import has no need to tell Dynamo."""
    phase = object.__new__(Phase)
    Phase.__init__(phase, name, None, None, None)
    return phase


DATA, FORWARD, BACKWARD, OPTIMIZER = map(_own_phase, PHASES)


@overload
def span[Function: Callable[..., Any]](name: Function, /) -> Function: ...
@overload
def span(
    name: str, domain: str | None = None, color: Color = None, category: Category = None, payload: Payload = None
) -> Span: ...
@overload
def span[Function: Callable[..., Any]](
    *, domain: str | None = None, color: Color = None, category: Category = None, payload: Payload = None
) -> Callable[[Function], Function]: ...
@never_compiled
def span(name: Any = None, domain: Any = None, color: Any = None, category: Any = None, payload: Any = None) -> Any:
    """Mark a stretch of work, as a `with` block or a decorator. It is an NVTX range, and is timed while a Probe runs.

    Args:
        name: what the range is called. `data`, `forward`, `backward` and `optimizer` are the phases of a step.
            A decorator without one takes the function's.
        domain: the NVTX domain. The default is the step's stage. Time in `checkpoint` is reported as such.
        color: a name such as "green", "#008000" or 0x008000.
        category: an NVTX category, as a number or a name.
        payload: a number to show with the range. Put numbers here, since Nsight gives each name a row.
    """
    if is_dynamo_compiling():
        return name if callable(name) else nullcontext()
    if domain is None and color is None and category is None:
        made = _cache.get(name)
    else:
        made = _cache.get((name, domain, color, category))
    if made is not None:
        return made if payload is None else made.with_payload(payload)
    if name is None:
        return partial(span, domain=domain, color=color, category=category, payload=payload)
    if callable(name) or isinstance(name, classmethod):
        return span(getattr(name, "__name__", type(name).__name__), domain, color, category, payload)(name)
    made = _make(name, domain, color, category)
    return made if payload is None else made.with_payload(payload)


@never_compiled
def mark(
    name: str, domain: str | None = None, color: Color = None, category: Category = None, payload: Payload = None
) -> None:
    """Put an instant on the NVTX timeline. The arguments are those of `span`."""
    if is_dynamo_compiling():
        return
    if domain == CHECKPOINT:
        note_checkpoint()
    if now.emitting:
        _make(name, domain, color, category).mark(payload)
