"""Names the module in which a stack runs, from the model's tree. No hook on the model is needed for that."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from torchprobe.common.frames import Frame
from torchprobe.rundir.memory_records import ModuleEntry

from .stacks import Stack

OUTSIDE_MODULES = "(outside any module)"
REPEATED = "*"

_PART_OF_A_BLOCK = re.compile(r".*\*\.[^.*]+")
_MAX_MODULES = 20
_MAX_NAMES_JOINED = 3


class ModuleNames:
    def __init__(self, entries: Sequence[ModuleEntry]) -> None:
        self._entries = entries
        self._children: dict[int, list[int]] = defaultdict(list)
        for index, entry in enumerate(entries):
            self._children[entry.parent if entry.parent < index else -1].append(index)
        self._names: dict[Stack, str | None] = {}

    def of(self, stack: Stack) -> str | None:
        """Such as `blocks.*.attn`: layers below a repeated block's parts count as those parts."""
        if stack not in self._names:
            self._names[stack] = self._name(self._innermost(stack))
        return self._names[stack]

    def _innermost(self, stack: Stack) -> list[int]:
        """The entries that the innermost call may be of. There are several only where one line calls them all."""
        calls: list[list[Frame]] = [[]]
        for frame in reversed(stack.frames):
            if frame.calls_module:
                calls.append([])
            else:
                calls[-1].append(frame)
        current = [-1]
        for callers, frames in pairwise(calls):
            level = current
            matching: list[int] = []
            while level and not matching:
                level = [child for parent in level for child in self._children[parent]]
                matching = [index for index in level if _runs_in(self._entries[index], frames)]
            lines = {frame.line for frame in callers}
            named = [index for index in matching if lines.intersection(self._entries[index].named_on)]
            current = named or matching or current
        return [index for index in current if index >= 0]

    def _name(self, indices: list[int]) -> str | None:
        names = list(dict.fromkeys(self._shown(index) for index in indices))
        return " or ".join(names[:_MAX_NAMES_JOINED]) or None

    def _shown(self, index: int) -> str:
        entry = self._entries[index]
        while 0 <= (parent := self._entries[index].parent) < index:
            index = parent
        path = f"{self._entries[index].kind}.{entry.path}" if entry.path.startswith(REPEATED) else entry.path
        if part := _PART_OF_A_BLOCK.match(path):
            return part[0]
        return f"{path} ({entry.kind})" if REPEATED in path else path or entry.kind


def _runs_in(entry: ModuleEntry, frames: list[Frame]) -> bool:
    if not entry.forward:
        return False
    file, first, last = entry.forward
    return any(frame.file == file and first <= frame.line <= last for frame in frames)


def by_module(sizes: Iterable[tuple[str | None, int]]) -> list[dict[str, Any]]:
    """The largest first. It is empty if no module is known, and otherwise adds up to the whole."""
    totals: Counter[str] = Counter()
    for module, size in sizes:
        totals[module or OUTSIDE_MODULES] += size
    if set(totals) <= {OUTSIDE_MODULES}:
        return []
    ranked = totals.most_common()
    rest = [("(other modules)", sum(size for _, size in ranked[_MAX_MODULES:]))] if ranked[_MAX_MODULES:] else []
    return [{"module": module, "bytes": size} for module, size in ranked[:_MAX_MODULES] + rest]
