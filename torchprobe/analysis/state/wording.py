"""Places and durations in words. The job's own message uses them too."""

from typing import Any

from torchprobe.common.frames import Frame
from torchprobe.rundir.heartbeat import Place

Finding = dict[str, Any]

_ACTIVITIES = {
    "loader": "waiting for a loader worker",
    "lock": "waiting for a lock, queue or thread",
    "compile": "compiling",
    "checkpoint": "in a checkpoint",
}


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def when(place: Place) -> str:
    """Such as "in backward of step 40" or "after step 39"."""
    if place.step is None:
        return "before the first step"
    step = f"{'' if place.stage == 'train' else f'{place.stage} '}step {place.step}{' or a later one' * place.or_later}"
    if not place.in_step:
        return f"after {step}"
    return f"in {place.phase} of {step}" if place.phase else f"in {step}"


def at(frame: Frame | None) -> str:
    return f"at {frame.short_name}" if frame else "at an unknown line"


def doing(place: Place) -> str:
    """What the line is doing, or nothing if it is the user's own work."""
    if place.activity == "listener":
        return f"in the listener {place.name}"
    if place.activity in ("collective", "rendezvous"):
        return f"in {place.name}"
    return _ACTIVITIES.get(place.activity or "", "")


def clauses(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def place_keys(place: Place, frame: Frame | None = None) -> dict[str, Any]:
    """The keys that place a finding."""
    frame = frame or place.frame
    phase = place.phase or (None if place.step is None else "other")
    return {"stage": place.stage, "step": place.step, "phase": phase, **(frame._asdict() if frame else {})}


def state_finding(kind: str, message: str, action: str, **evidence: Any) -> Finding:
    known = {key: value for key, value in evidence.items() if value is not None}
    return {"kind": kind, "message": message, "action": action, **known}
