"""Sets of ranks as short text."""

from collections.abc import Iterable
from functools import lru_cache

MAX_NAMED_STRETCHES = 8


def _stretches(ranks: Iterable[int]) -> list[str]:
    bounds: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if bounds and bounds[-1][1] == rank - 1:
            bounds[-1][1] = rank
        else:
            bounds.append([rank, rank])
    return [str(first) if first == last else f"{first}-{last}" for first, last in bounds]


def pack_ranks(ranks: Iterable[int]) -> str:
    """Such as "0,2-63"."""
    return ",".join(_stretches(ranks))


@lru_cache(maxsize=4096)
def unpack_ranks(packed: str, below: int) -> tuple[int, ...]:
    """The reverse of `pack_ranks`, leaving out the ranks from `below` on."""
    bounds = [stretch.split("-") for stretch in packed.split(",") if stretch]
    return tuple(rank for ends in bounds for rank in range(int(ends[0]), min(int(ends[-1]) + 1, below)))


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 1" or "ranks 0 and 2-63"."""
    distinct = set(ranks)
    *others, last = stretches = _stretches(distinct)
    if len(stretches) > MAX_NAMED_STRETCHES:
        return f"{len(distinct):,} ranks ({', '.join(stretches[:MAX_NAMED_STRETCHES])} and more)"
    return f"rank{'s' * (len(distinct) > 1)} {', '.join(others)}{' and ' * bool(others)}{last}"
