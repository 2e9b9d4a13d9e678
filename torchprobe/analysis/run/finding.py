"""What the run's findings have in common."""

from typing import Any

from torchprobe.common.units import format_ms, format_share

from .columns import BACKWARD, DATA, FORWARD, GAP, OPTIMIZER, OTHER, PARTS
from .ledger import Ledger
from .places import SampledLine

Finding = dict[str, Any]

# A rank waits for others inside a collective. The likelier a part is to hold one, the later it stands here.
BLAME_ORDER = (DATA, GAP, OPTIMIZER, OTHER, FORWARD, BACKWARD)


def finding(kind: str, message: str, action: str, place: SampledLine | None = None, /, **evidence: Any) -> Finding:
    known = {key: value for key, value in evidence.items() if value is not None}
    return {"kind": kind, "message": message, "action": action, **(place.keys() if place else {}), **known}


def cost_keys(ledger: Ledger, ms: float) -> dict[str, Any]:
    return {"share": ledger.share(ms), "ms_per_step": ms / max(ledger.steps, 1)}


def amount(ledger: Ledger, ms: float) -> str:
    """Such as "40% of the time (12.0 ms a step)"."""
    return f"{format_share(ledger.share(ms))} of the time ({format_ms(ms / max(ledger.steps, 1))} a step)"


def phase_of(part: int) -> dict[str, Any]:
    """The keys that place a finding. The time between steps is time that no phase claims."""
    return {"phase": "other", "between_steps": True} if part == GAP else {"phase": PARTS[part]}


def part_of(found: Finding) -> int | None:
    return GAP if found.get("between_steps") else PARTS.index(found["phase"]) if found.get("phase") in PARTS else None


def where(part: int) -> str:
    return {GAP: "between steps", OTHER: "outside the marked phases"}.get(part, f"in {PARTS[part]}")
