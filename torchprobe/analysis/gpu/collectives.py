"""What each collective cost, and which rank the others waited for."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from .account import EXPOSED_NCCL, Account
from .intervals import NOTHING, Array, groups, pick, without_overlap
from .known_names import collective_of
from .model import LaunchedWork


def _by_collective(account: Account) -> tuple[LaunchedWork, dict[str, Array]]:
    """The GPU's communication kernels, and which of them belong to each collective."""
    host, kernels = account.host, account.work.take(account.is_communication)
    if not len(kernels):
        return kernels, {}
    in_range = host.ranges.name_at(pick(host.process.calls.thread, kernels.call, NOTHING), kernels.launched)
    rows: dict[str, list[Array]] = defaultdict(list)
    for key, own in groups(kernels.name << 32 | in_range):
        kernel, launching_range = divmod(key, 2**32)
        rows[collective_of(host.names[kernel], host.names[launching_range])].append(own)
    return kernels, {name: np.sort(np.concatenate(parts)) for name, parts in rows.items()}


def collective_totals(accounts: Sequence[Account]) -> list[dict[str, Any]]:
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for account in accounts:
        kernels, collectives = _by_collective(account)
        # Time in which two collectives ran goes to the one that began first. The kernels are already in that order.
        _, start, end = without_overlap(kernels.start, kernels.end)
        exposed = account.parts[EXPOSED_NCCL].time_within(start, end)
        for name, rows in collectives.items():
            kernel_ns, exposed_ns = int(kernels.duration[rows].sum()), int(exposed[rows].sum())
            totals[name].update(count=len(rows), kernel_ns=kernel_ns, exposed_ns=exposed_ns)
    return [{"name": name, **sums} for name, sums in sorted(totals.items(), key=lambda item: -item[1]["exposed_ns"])]


def arrivals(accounts: Sequence[Account]) -> list[dict[str, Any]]:
    """For each GPU, at how many collectives it came last and how long the others waited for it; the worst first.

    A collective ends at the same moment everywhere, so the rank whose kernel is the shortest came last. That needs no
    common clock. Kernels are paired by step, collective and order, where every rank ran the same number of them.
    """
    lengths: dict[tuple[int, str], dict[int, Array]] = defaultdict(dict)
    for member, account in enumerate(accounts):
        kernels, collectives = _by_collective(account)
        steps = account.host.steps
        step = pick(steps.number, steps.position_of(kernels.launched), NOTHING)
        for name, rows in collectives.items():
            for number, own in groups(step[rows]):
                lengths[number, name][member] = kernels.duration[rows[own]]
    compared, came_last, waited_for = np.zeros((3, len(accounts)), np.int64)
    for by_member in lengths.values():
        members = np.array(list(by_member))
        ranks = {tuple(accounts[member].identity().values()) for member in by_member}
        if len(members) > 1 and len(ranks) == len(members) and len(set(map(len, by_member.values()))) == 1:
            table = np.array(list(by_member.values()))
            last = members[table.argmin(axis=0)]
            compared[members] += table.shape[1]
            np.add.at(came_last, last, 1)
            np.add.at(waited_for, last, (table - table.min(axis=0)).sum(axis=0) // (len(members) - 1))
    by_account = zip(accounts, compared.tolist(), came_last.tolist(), waited_for.tolist(), strict=True)
    figures = [
        account.identity() | {"collectives": count, "last": last, "others_waited_ns": waited_ns}
        for account, count, last, waited_ns in by_account
        if count
    ]
    return sorted(figures, key=lambda entry: -entry["others_waited_ns"])
