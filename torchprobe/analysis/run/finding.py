"""What the run's findings have in common."""

from typing import Any

from .columns import BACKWARD, DATA, FORWARD, GAP, OPTIMIZER, OTHER, PARTS

Finding = dict[str, Any]

# A rank waits for others inside a collective. The likelier a part is to hold one, the later it stands here.
BLAME_ORDER = (DATA, GAP, OPTIMIZER, OTHER, FORWARD, BACKWARD)


def finding(kind: str, message: str, action: str, **evidence: Any) -> Finding:
    known = {key: value for key, value in evidence.items() if value is not None}
    return {"kind": kind, "message": message, "action": action, **known}


def phase_of(part: int) -> dict[str, Any]:
    """The keys that place a finding. The time between steps is time that no phase claims."""
    return {"phase": "other", "between_steps": True} if part == GAP else {"phase": PARTS[part]}


def where(part: int) -> str:
    return {GAP: "between steps", OTHER: "outside the marked phases"}.get(part, f"in {PARTS[part]}")
