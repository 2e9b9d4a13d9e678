"""Sums over several GPUs: the idle time by cause and place, and the syncs."""

from collections.abc import Sequence
from typing import Any

from .account import Account
from .host import place_keys
from .idle import CAUSES, SYNC, tally_syncs
from .intervals import Tally
from .model import Recording

MAX_PLACES = 10
MAX_SYNCS = 50


def sync_totals(accounts: Sequence[Account], recording: Recording) -> list[dict[str, Any]]:
    """The places that wait for the GPU, the one that left it idle for longest first."""
    tally = Tally()
    for account in accounts:
        tally_syncs(tally, account.host, account.idle)
    worst = sorted(tally.items(), key=lambda item: (-item[1][2], -item[1][1]))[:MAX_SYNCS]
    return [
        place_keys(recording, *place) | {"count": count, "blocked_ns": blocked_ns, "idle_ns": idle_ns}
        for place, (count, blocked_ns, idle_ns) in worst
    ]


def idle_totals(accounts: Sequence[Account], recording: Recording, syncs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each cause of idle time, the largest first, with the places where the host was."""
    totals: list[dict[str, Any]] = []
    for cause in CAUSES:
        if not (idle_ns := sum(account.idle.causes[cause].total for account in accounts)):
            continue
        tally = Tally()
        for account in accounts:
            for place, sums in account.idle_places.get(cause, {}).items():
                tally.add_sums(place, sums)
        worst = sorted(tally.items(), key=lambda item: -item[1][1])[:MAX_PLACES]
        places = [place_keys(recording, *place) | {"idle_ns": time} for place, (_, time) in worst]
        if cause == SYNC:
            places = [sync for sync in syncs[:MAX_PLACES] if sync["idle_ns"]]
        totals.append({"cause": cause, "idle_ns": idle_ns, "places": places})
    return sorted(totals, key=lambda entry: -entry["idle_ns"])
