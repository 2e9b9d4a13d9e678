"""Blocks by the source line that allocated them. The parts add up to the whole."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from torchprobe.common.frames import Frame

from .layout import Block
from .stacks import BACKWARD

OLDER = "(older than the history)"
_IN_BACKWARD = "(backward pass)"
_UNKNOWN = "(no stack recorded)"


def place(frame: Frame | None) -> dict[str, Any]:
    return frame._asdict() if frame else dict.fromkeys(Frame._fields)


def stackless_label(block: Block) -> str:
    if block.is_older and not block.is_unrecorded:
        return OLDER
    return _IN_BACKWARD if block.phase == BACKWARD else _UNKNOWN


def holders(blocks: Iterable[Block]) -> list[dict[str, Any]]:
    groups: dict[tuple[str, int] | str, list[Block]] = defaultdict(list)
    for block in blocks:
        site = block.stack.site
        groups[(site.file, site.line) if site else stackless_label(block)].append(block)
    return sorted(map(_holder, groups.values()), key=lambda holder: -holder["bytes"])


def _holder(blocks: list[Block]) -> dict[str, Any]:
    phases: Counter[str | None] = Counter()
    libraries: Counter[Frame | None] = Counter()
    for block in blocks:
        phases[block.phase] += block.size
        libraries[block.stack.via] += block.size
    site, via = blocks[0].stack.site, libraries.most_common(1)[0][0]
    return {
        **place(site),
        "label": site.short_name if site else stackless_label(blocks[0]),
        "via": via.short_name if via else None,
        "bytes": phases.total(),
        "count": len(blocks),
        "phase": phases.most_common(1)[0][0],
        "inferred_bytes": sum(block.size for block in blocks if block.stack_is_inferred),
    }
