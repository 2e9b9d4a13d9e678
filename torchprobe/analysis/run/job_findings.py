"""The findings of the whole job: each cost once, however many ranks and trials have it, and the largest first."""

from collections import defaultdict
from typing import Any

from .columns import DATA
from .digest import RankDigest, StageDigest
from .finding import BLAME_ORDER, Finding, part_of
from .input_bound import find_input_bound
from .memory_growth import find_memory_growth
from .stalls import MAX_FINDINGS, find_stalls
from .stragglers import find_stragglers


def job_findings(ranks: list[RankDigest], trials: dict[str, dict[int, StageDigest]], world_size: int) -> list[Finding]:
    """`trials` has the digests of the main stage, by label and then by rank."""
    if not trials:
        return []
    hosts = {rank.rank: rank.about["host"] for rank in ranks}
    device_bytes = min(filter(None, (rank.about["device_bytes"] for rank in ranks)), default=None)
    stragglers: dict[int, Finding] = {}
    growths: list[Finding] = []
    stalls: list[Finding] = []
    for label, digests in trials.items():
        profiles, growing, outliers = (
            {rank: value for rank, digest in digests.items() if (value := getattr(digest, name))}
            for name in ("profile", "growth", "outliers")
        )
        for found in find_stragglers(profiles, hosts):
            stragglers.setdefault(found["rank"], found | {"stage": label})
        growths += [found | {"stage": label} for found in find_memory_growth(growing, device_bytes, world_size > 1)]
        stalls += [found | {"stage": label} for found in find_stalls(outliers, world_size)]

    costs = _shared_costs(ranks, stragglers, world_size)
    if not any(cost["kind"] == "drift" and part_of(cost) == DATA for cost in costs):
        costs += find_input_bound([rank.costs.wait for rank in ranks if rank.costs.wait])
    costs += [found for found in stragglers.values() if not any(_is_cause(cost, found) for cost in costs)]
    costs = [{"stage": next(iter(trials))} | cost for cost in sorted(costs, key=lambda cost: -cost["share"])]
    return [*costs, *growths[:1], *sorted(stalls, key=lambda stall: stall["usual_ms"] - stall["ms"])[:MAX_FINDINGS]]


def _shared_costs(ranks: list[RankDigest], stragglers: dict[int, Finding], world_size: int) -> list[Finding]:
    alike: dict[tuple[Any, ...], dict[int, Finding]] = defaultdict(dict)
    for digest in ranks:
        for found in digest.costs.findings:
            line = (found.get("file"), found.get("line")) if found["kind"] == "slow_line" else ()
            alike[(found["kind"], *line)].setdefault(digest.rank, found)
    costs = []
    for (kind, *_), by_rank in alike.items():
        # When one rank drifts, the others wait longer and longer for it in a later phase.
        rank = min(by_rank, key=lambda rank: (kind == "drift" and _blame(by_rank[rank]), -by_rank[rank]["share"]))
        found = by_rank[rank]
        if kind == "slow_line" and all(part_of(stragglers.get(own, {})) == part_of(found) for own in by_rank):
            continue  # the straggler's finding names the line
        if world_size > 1:
            others = f", and {len(by_rank):,} ranks have this cost" if len(by_rank) > 1 and kind != "drift" else ""
            found = found | {
                "rank": rank,
                "message": f"{found['message']} These are the figures of rank {rank}{others}.",
            }
        costs.append(found)
    return costs


def _is_cause(cost: Finding, straggler: Finding) -> bool:
    """Whether the rank is slow because of this cost, such as a drift or a sync, which then needs no second finding."""
    is_same_line = "line" in cost and all(cost[key] == straggler.get(key) for key in ("file", "line"))
    is_same_part = cost["kind"] == "drift" and part_of(cost) == part_of(straggler)
    return cost.get("rank") == straggler["rank"] and (is_same_line or is_same_part)


def _blame(found: Finding) -> int:
    return BLAME_ORDER.index(part_of(found) or DATA)
