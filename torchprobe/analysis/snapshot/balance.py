"""Remarks on devices or ranks whose memory is far out of balance."""

from typing import Any

from torchprobe.common.units import format_bytes

_IMBALANCE, _SMALLEST_IMBALANCE = 1.5, 64 << 20


def imbalance(noun: str, peaks: dict[Any, int]) -> list[str]:
    """A remark, if one device or rank needs far more than another."""
    most, least = max(peaks, key=peaks.__getitem__, default=None), min(peaks, key=peaks.__getitem__, default=None)
    if not peaks or peaks[most] < max(peaks[least] * _IMBALANCE, peaks[least] + _SMALLEST_IMBALANCE):
        return []
    return [
        f"Memory is out of balance: {noun} {most} peaks at {format_bytes(peaks[most])}, and {noun} {least} at "
        f"{format_bytes(peaks[least])}. Spread the layers, or whatever is gathered there, more evenly."
    ]
