"""NVTX ranges and marks. Only this file calls the `nvtx` package."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from numbers import Integral, Real
from typing import Any

import nvtx
from nvtx._lib.lib import DomainHandle

DEFAULT_DOMAIN = "torchprobe"
DOMAIN_COLORS = {
    "init": 0xFFFFFF,
    "train": 0x008000,
    "validation": 0x0000FF,
    "sanity": 0x0000FF,
    "test": 0x800080,
    "predict": 0xFFFF00,
    "tune": 0xFFC0CB,
    "checkpoint": 0xFFA500,
    "error": 0xFF0000,
}
_OTHER_COLOR = 0x808080

Color = int | str | None
Category = int | str | None
Payload = int | float | None


@cache
def nvtx_domain(name: str) -> Any:
    if DomainHandle().enabled() or not (nvtx.enabled() and _started_by_nsys()):
        return nvtx.get_domain(name)
    # Before 2025, nsys records NVTX but cannot say that it does, and so the package hands out a domain that is mute.
    domain = object.__new__(nvtx.Domain)
    domain.handle = DomainHandle(name)
    nvtx.Domain.__init__(domain, name)
    return domain


def _started_by_nsys() -> bool:
    # `torchprobe run` takes nsys's variables out of `os.environ`, and leaves them for C code.
    return bool(ctypes.CDLL(None).getenv(b"NSYS_PROFILING_SESSION_ID"))


@cache
def profiler_attached() -> bool:
    """Whether Nsight, or another tool that reads NVTX, started this process."""
    return isinstance(nvtx_domain(DEFAULT_DOMAIN), nvtx.Domain)


@cache
def color_number(color: Color) -> int | None:
    """Raises ValueError for an unknown name."""
    if isinstance(color, str):
        name = color.strip().lower()
        return DOMAIN_COLORS["tune"] if name == "pink" else int(nvtx.colors.color_to_hex(name))
    return None if color is None else color & 0xFFFFFFFF


def attributes(domain: str, name: str, color: Color = None, category: Category = None, payload: Any = None) -> Any:
    rgb = DOMAIN_COLORS.get(domain, _OTHER_COLOR) if color is None else color_number(color)
    return nvtx_domain(domain).get_event_attributes(name, rgb, category, _number(payload))


def _number(payload: Any) -> Payload:
    """NVTX takes exact ints and floats. A tensor is left out, since reading it would wait for the GPU."""
    if payload is None:
        return None
    if (type(payload) is int or isinstance(payload, Integral)) and -(2**63) <= int(payload) < 2**63:
        return int(payload)
    return float(payload) if isinstance(payload, Real) else None


def start_range(
    domain: str, name: str, color: Color = None, category: Category = None, payload: Payload = None
) -> Callable[[], None]:
    """Start a range that may overlap others and end on any thread, and return what ends it."""
    handle = nvtx_domain(domain)
    return partial(handle.end_range, handle.start_range(attributes(domain, name, color, category, payload)))


def marker(domain: str, name: str, color: Color, category: Category, payload: Payload) -> Callable[[], None]:
    return partial(nvtx_domain(domain).mark, attributes(domain, name, color, category, payload))


def sample_counter(name: str, value: float) -> None:
    nvtx_domain(DEFAULT_DOMAIN).get_counter(name, float).sample(float(value))
