"""A step's tape: one flat list in which each change of phase leaves a code and then a reading of the clock.

A phase's name is the code for its start, and the name in a tuple is the code for its end. Starting a phase suspends the
one that is running. Recording costs next to nothing, and all the work of making sense of it is here.
"""

from typing import Any

MAX_SPAN_NAMES = 20_000
OTHER_SPANS = "(other spans)"

PAUSE, RESUME = 0, 1
"""The codes around a stretch that is not the step's own: a nested step, or the work of a user's listener."""

Tape = list[Any]
SpanTotals = dict[str, list[int]]
"""Each name's count and nanoseconds."""
Edge = tuple[str | None, int, Any]
"""The phase that runs from now on, a reading of `time.perf_counter_ns`, and the code that was recorded."""
OpenPhases = tuple[tuple[str, int], ...]
"""Each one's name and start, innermost last."""


def add_span(totals: SpanTotals, name: str, elapsed_ns: int) -> None:
    """Count one span. Past the limit on names, new ones are summed under one."""
    if name in totals:
        total = totals[name]
        total[0] += 1
        total[1] += elapsed_ns
    elif len(totals) < MAX_SPAN_NAMES or name == OTHER_SPANS:
        totals[name] = [1, elapsed_ns]
    else:
        add_span(totals, OTHER_SPANS, elapsed_ns)


def without_innermost(phases: OpenPhases, name: str) -> tuple[OpenPhases, int | None]:
    """Those that stay open when a phase of that name ends, and its start, if there is one."""
    for at in range(len(phases) - 1, -1, -1):
        if phases[at][0] == name:
            return phases[:at] + phases[at + 1 :], phases[at][1]
    return phases, None


def replay(tape: Tape, phases: OpenPhases, spans: SpanTotals | None = None) -> tuple[list[Edge], OpenPhases]:
    """The edges on `tape`, given the phases that were open before it, and those that are open after it.

    Each phase that ends is added to `spans`, with the time of the phases that interrupted it.
    """
    edges: list[Edge] = []
    items = iter(tape)
    for code, clock_ns in zip(items, items, strict=False):
        if type(code) is str:
            phases += ((code, clock_ns),)
        elif type(code) is tuple:
            phases, start_ns = without_innermost(phases, code[0])
            if spans is not None and start_ns is not None:
                add_span(spans, code[0], clock_ns - start_ns)
        edges.append((phases[-1][0] if phases and code != PAUSE else None, clock_ns, code))
    return edges, phases


def fold(tape: Tape, phases: OpenPhases, end_ns: int, host_ns: dict[str, int], spans: SpanTotals) -> OpenPhases:
    """Add each phase's own time to `host_ns`, and its spans to `spans`. With `end_ns`, open phases end there."""
    if not phases and not len(tape) % 4:  # nearly every step is a row of phases that each start and end once
        items = iter(tape)
        flat_ns = {name: end - start for name, start, code, end in zip(items, items, items, items) if code == (name,)}  # noqa: B905
        if len(flat_ns) * 4 == len(tape) and not host_ns:
            host_ns |= flat_ns
            spans |= {name: [1, elapsed_ns] for name, elapsed_ns in flat_ns.items()}
            return ()
    edges, phases = replay(tape, phases, spans)
    for (phase, since_ns, _), (_, until_ns, _) in zip(edges, [*edges[1:], (None, end_ns, None)], strict=False):
        if phase and until_ns:
            host_ns[phase] = host_ns.get(phase, 0) + until_ns - since_ns
    for name, start_ns in phases if end_ns else ():
        add_span(spans, name, end_ns - start_ns)
    return phases
