"""Live memory as a flame graph: one SVG with no script, quick enough to draw while a job is failing."""

from collections import defaultdict
from collections.abc import Iterator
from html import escape

from torchprobe.analysis.snapshot.pictures import FoldedStacks
from torchprobe.common.units import format_bytes, format_share, printable

_WIDTH, _ROW, _CHARACTER = 1100, 18, 6.7
_NARROWEST = 0.5
_USERS, _OTHERS = "#f6b26b", "#d5dae0"


def flamegraph(stacks: FoldedStacks, title: str) -> str:
    """Callers are above their callees, and the user's own frames are coloured."""
    total = sum(stacks.values())
    boxes = [(0, 0.0, total, title, False), *_boxes(stacks, 0, 0.0, total * _NARROWEST / _WIDTH)]
    height = (max(box[0] for box in boxes) + 1) * _ROW
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
        'font-family="monospace" font-size="11">'
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>{"".join(_draw(*box, total) for box in boxes)}</svg>\n'
    )


def _boxes(
    stacks: FoldedStacks, depth: int, offset: float, smallest: float
) -> Iterator[tuple[int, float, int, str, bool]]:
    callees: dict[tuple[str, bool], FoldedStacks] = defaultdict(dict)
    for stack, size in stacks.items():
        if len(stack) > depth:
            callees[stack[depth]][stack] = size
    for (name, is_users), below in sorted(callees.items(), key=lambda item: -sum(item[1].values())):
        size = sum(below.values())
        if size > smallest:
            yield depth + 1, offset, size, name, is_users
            yield from _boxes(below, depth + 1, offset, smallest)
        offset += size


def _draw(row: int, offset: float, size: int, name: str, is_users: bool, total: int) -> str:
    share = size / total if total else 1
    x, y, width = offset / (total or 1) * _WIDTH, row * _ROW, share * _WIDTH
    label = f"{printable(name, 200)} ({format_bytes(size)}, {format_share(share)})"
    room = int((width - 6) / _CHARACTER)
    shown = label if len(label) <= room else f"{label[: room - 1]}…" if room > 3 else ""
    return (
        f'<g><title>{escape(label)}</title><rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{_ROW}" '
        f'fill="{_USERS if is_users else _OTHERS}" stroke="#fff"/>'
        f'<text x="{x + 3:.1f}" y="{y + 13}">{escape(shown)}</text></g>'
    )
