"""Names the large entries of the GPUs' account, each with its share of the time and a remedy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchprobe.common.units import counted, format_bytes, format_ns, format_share, printable

from . import remedies
from .account import COMPUTE, EXPOSED_NCCL, Account
from .collectives import arrivals, collective_totals
from .host import describe_place, place_keys
from .idle import DATA, HOST, LAUNCHES, SYNC
from .intervals import NOTHING, Tally, pick
from .known_names import short_kernel_name
from .model import DEVICE_TO_DEVICE, DIRECTIONS, KERNEL, NO_NAME, Recording
from .tensor_cores import float32_kernels, float32_ns, remedy_for_float32
from .totals import copy_totals
from .waits import idle_totals, sync_totals

MIN_SHARE = 0.10
"""Of the time of all GPUs together."""
MIN_SHARE_OF_ONE_GPU = 0.25
"""One slow rank holds up all the others, however little it adds to their sum."""
BUSY_SHARE = 0.85
"""GPUs that compute for this much of their time are kept busy, whatever the rest went on."""
MIN_SPAN_NS = 50_000
"""A shorter span is a few launches, which show nothing."""
MIN_USE_OF_A_GPU = 0.01
"""A GPU that its process used less than this, against its busiest, is not one that it trains on."""
MIN_SHARE_OF_A_LATE_RANK = 0.5
"""Of the exposed communication. Below it, waiting for the last rank is not the main cost."""
MIN_SHARE_OF_A_CAUSE = 0.2
"""A finding names the causes, and for each the place, that make up this much of it."""
MAX_KERNEL_CHARACTERS = 100

Finding = dict[str, Any]
_LATE_HOST = {
    LAUNCHES: "is launching kernels",
    HOST: "does other work for a millisecond or more",
    DATA: "waits for data",
}
_DIRECTION_WORDS = {
    "host_to_device": "from the host",
    "device_to_host": "to the host",
    "device_to_device": "within or between GPUs",
}


@dataclass
class _Case:
    """One large entry, to be explained."""

    accounts: Sequence[Account]
    """Of the GPUs that it concerns."""
    all_accounts: Sequence[Account]
    recording: Recording
    amount: str
    """Such as "40% of the time on rank 3"."""

    def with_hint(self, remedy: str) -> str:
        return remedy if self.recording.frames else f"{remedy} {remedies.TO_SEE_THE_LINE}"


def findings_of(accounts: Sequence[Account], recording: Recording) -> list[Finding]:
    """The largest first."""
    accounts = _worth_judging(accounts)
    kinds: dict[str, tuple[Callable[[Account], int], Callable[[_Case], Finding]]] = {
        "host_bound": (lambda account: sum(account.idle.causes[cause].total for cause in _LATE_HOST), _host_bound),
        "sync": (lambda account: account.idle.causes[SYNC].total, _sync),
        "copy_bound": (lambda account: sum(account.parts[way].total for way in DIRECTIONS.values()), _copy_bound),
        "exposed_communication": (lambda account: account.parts[EXPOSED_NCCL].total, _exposed_communication),
        "no_tensor_cores": (float32_ns, _no_tensor_cores),
    }
    is_kept_busy = _share([(account, account.parts[COMPUTE].total) for account in accounts]) >= BUSY_SHARE
    findings = []
    for kind, (lost_ns, explain) in kinds.items():
        losses = [(account, lost_ns(account)) for account in accounts]
        if _share(losses) < MIN_SHARE or (is_kept_busy and kind != "no_tensor_cores"):
            losses = [loss for loss in losses if _share([loss]) >= MIN_SHARE_OF_ONE_GPU]
        if not losses:
            continue
        concerned, share = [account for account, _ in losses], _share(losses)
        amount, found = f"{format_share(share)} of the time", {"kind": kind, "share": share}
        if len(concerned) < len(accounts):
            found |= max(losses, key=lambda loss: _share([loss]))[0].identity()
            others = f" and {counted(len(concerned) - 1, 'other')}" if len(concerned) > 1 else ""
            amount += f" on {describe_gpu(found)}{others}"
        findings.append(
            found | explain(_Case(concerned, accounts, recording, amount)) | {"certain": recording.is_whole}
        )
    return sorted(findings, key=lambda found: -found["share"])


def describe_gpu(identity: dict[str, Any]) -> str:
    if identity["rank"] is not None:
        return f"rank {identity['rank']}"
    return f"GPU {identity['device']} (pid {identity['pid']})"


def _worth_judging(accounts: Sequence[Account]) -> list[Account]:
    busiest: dict[int, int] = {}
    for account in accounts:
        busiest[id(account.host)] = max(busiest.get(id(account.host), 0), account.busy_ns)
    return [
        account
        for account in accounts
        if account.span_ns >= MIN_SPAN_NS and account.busy_ns >= busiest[id(account.host)] * MIN_USE_OF_A_GPU
    ]


def _share(losses: list[tuple[Account, int]]) -> float:
    return sum(lost for _, lost in losses) / (sum(account.span_ns for account, _ in losses) or 1)


def _place_only(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: entry[key] for key in ("call", "range", "operator", "file", "line", "function") if key in entry}


def _host_bound(case: _Case) -> Finding:
    causes = [entry for entry in idle_totals(case.accounts, case.recording, []) if entry["cause"] in _LATE_HOST]
    waited_ns = sum(entry["idle_ns"] for entry in causes)
    causes = [entry for entry in causes if entry["idle_ns"] >= waited_ns * MIN_SHARE_OF_A_CAUSE]
    lengths = np.concatenate([account.work.duration[account.work.kind == KERNEL] for account in case.accounts])
    median_ns = int(np.median(lengths)) if len(lengths) else None
    in_steps = np.concatenate([account.kernels_by_step for account in case.accounts])
    per_step = round(np.median(in_steps)) if len(in_steps) else None
    message = f"The GPU waits for the host for {case.amount}. It runs "
    message += counted(len(lengths), "kernel") if per_step is None else f"{counted(per_step, 'kernel')} a step"
    message += f", with a median length of {format_ns(median_ns)}." if median_ns is not None else "."
    places: list[dict[str, Any]] = []
    for entry in causes:
        message += (
            f" For {format_share(entry['idle_ns'] / waited_ns)} of the wait the host {_LATE_HOST[entry['cause']]}"
        )
        large = (place for place in entry["places"] if place["idle_ns"] >= entry["idle_ns"] * MIN_SHARE_OF_A_CAUSE)
        places.append(next(filter(describe_place, large), {}))
        message += f", above all in {describe_place(places[-1])}." if places[-1] else "."
    cause, remedy = causes[0]["cause"], " ".join(remedies.FOR_A_LATE_HOST[entry["cause"]] for entry in causes)
    return {
        "message": message,
        "action": case.with_hint(remedy) if cause == HOST else remedy,
        "cause": cause,
        "kernels_per_step": per_step,
        "median_kernel_ns": median_ns,
        **_place_only(places[0]),
    }


def _sync(case: _Case) -> Finding:
    worst, *others = sync_totals(case.accounts, case.recording)
    message = (
        f"The GPU is idle for {case.amount} because the host waits for it and lets its queue run empty. "
        f"The worst is {describe_place(worst) or 'a blocking copy'}: {counted(worst['count'], 'call')}, "
        f"which left it idle for {format_ns(worst['idle_ns'])}."
    )
    if also := sum(other["idle_ns"] >= worst["idle_ns"] * MIN_SHARE for other in others):
        message += f" There {'is' if also == 1 else 'are'} {counted(also, 'more place')}."
    remedy = remedies.FOR_A_SYNC
    if worst.get("operator") in ("aten::to", "aten::copy_", "aten::_to_copy"):
        remedy = remedies.FOR_A_BLOCKING_COPY
    elif any(word in worst.get("call", "") for word in ("DeviceSynchronize", "Free")):
        remedy = remedies.FOR_AN_EXPLICIT_SYNC
    evidence = {"count": worst["count"], **_place_only(worst)}
    return {"message": message, "action": case.with_hint(remedy), **evidence}


def _copy_bound(case: _Case) -> Finding:
    kind = max(DIRECTIONS, key=lambda kind: sum(account.parts[DIRECTIONS[kind]].total for account in case.accounts))
    copies = [account.work.take(account.work.kind == kind) for account in case.accounts]
    (total,) = copy_totals(copies)
    known = kind != DEVICE_TO_DEVICE and total["pageable_ns"] + total["pinned_ns"] > 0
    pageable = total["pageable_ns"] > total["pinned_ns"] if known else None
    message = f"The GPU copies, with no compute beside it, for {case.amount}. "
    message += f"Most is {_DIRECTION_WORDS[total['direction']]}: {total['count']:,} "
    message += "copy" if total["count"] == 1 else "copies"
    if total["bytes_per_second"]:
        message += f" of {format_bytes(total['bytes'])} in all, at {format_bytes(total['bytes_per_second'])}/s"
    message += "." if pageable is None else f". The host's memory is {'pageable' if pageable else 'pinned'}."

    tally = Tally()
    for account, own in zip(case.accounts, copies, strict=True):
        thread = pick(account.host.process.calls.thread, own.call, NOTHING)
        tally.add(account.host.place_at(thread, own.launched), own.duration)
    place = place_keys(case.recording, NO_NAME, *max(tally, key=lambda key: tally[key][1]))
    if place:
        message += f" The largest part comes from {describe_place(place)}."
    remedy = remedies.FOR_PAGEABLE_COPIES if pageable else remedies.FOR_OTHER_HOST_COPIES
    return {
        "message": message,
        "action": case.with_hint(remedies.FOR_COPIES_ON_THE_GPU if kind == DEVICE_TO_DEVICE else remedy),
        "direction": total["direction"],
        "pageable": pageable,
        "bytes_per_second": total["bytes_per_second"],
        **place,
    }


def _exposed_communication(case: _Case) -> Finding:
    collectives = [entry for entry in collective_totals(case.accounts) if entry["exposed_ns"] > 0]
    exposed_ns, largest = sum(entry["exposed_ns"] for entry in collectives), collectives[0]["name"]
    by_name = ", ".join(f"{entry['name']} {format_share(entry['exposed_ns'] / exposed_ns)}" for entry in collectives)
    message = f"Only communication runs for {case.amount}. Of that: {by_name}."
    found = {"collective": largest, "action": remedies.FOR_A_COLLECTIVE.get(largest, remedies.FOR_ANY_COLLECTIVE)}
    # The rank that the others wait for has little communication of its own, so it may not be among those concerned.
    if (ranks := arrivals(case.all_accounts)) and (late := ranks[0])["others_waited_ns"] > 0:
        message += (
            f" The others wait longest for {describe_gpu(late)}, which arrives last at {late['last']:,} of "
            f"{counted(late['collectives'], 'collective')} and holds them up for "
            f"{format_ns(late['others_waited_ns'])}."
        )
        found |= {key: late[key] for key in ("pid", "rank", "device")}
        if late["others_waited_ns"] >= exposed_ns / len(case.accounts) * MIN_SHARE_OF_A_LATE_RANK:
            found["action"] = remedies.FOR_A_LATE_RANK
    elif len(case.all_accounts) == 1:
        message += " This includes waiting for other ranks. A folder with each rank's trace shows which comes last."
    return {"message": message, **found}


def _no_tensor_cores(case: _Case) -> Finding:
    tally = Tally()
    for account in case.accounts:
        kernels = float32_kernels(account)
        tally.add([kernels.full_name], kernels.duration)
    kernel = case.recording.names[max(tally, key=lambda key: tally[key][1])[0]]
    worst = max(case.accounts, key=float32_ns)
    message = (
        f"Matrix products and convolutions run in plain float32 for {case.amount}, although "
        f"{worst.gpu.name or 'this GPU'} is several times as fast in 16 bits. "
        f"The longest is {printable(short_kernel_name(kernel), MAX_KERNEL_CHARACTERS)}."
    )
    return {"message": message, "action": remedy_for_float32(worst, kernel), "kernel": kernel}
