"""The report on a capture, a trace or a folder of traces."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from torchprobe.common.units import counted, format_share
from torchprobe.errors import InputError
from torchprobe.rundir.files import FORMAT

from .account import PARTS, Account, accounts_of, device_figures, step_figures
from .blocks import OnRead
from .collectives import arrivals, collective_totals
from .findings import MIN_SHARE, findings_of
from .host import Host
from .idle import LAUNCHES, QUEUED
from .intervals import NOTHING
from .model import KERNEL, MAX_GPUS, Recording
from .reading import read_recording
from .steps import only_the_steps
from .timeline import Timeline, typical_step
from .totals import copy_totals, kernel_totals, line_totals, operator_totals, range_totals
from .waits import idle_totals, sync_totals

TOP_KERNELS = 20


@dataclass
class Capture:
    report: dict[str, Any]
    timeline: Timeline | None


def analyse_capture(path: Path, on_read: OnRead | None = None) -> dict[str, Any]:
    return capture_with_timeline(path, on_read).report


def capture_with_timeline(path: Path, on_read: OnRead | None = None) -> Capture:
    recording = read_recording(path, on_read)
    hosts, accounts = hosts_and_accounts(recording)
    return Capture(_report(recording, hosts, accounts), typical_step(hosts, accounts))


def hosts_and_accounts(recording: Recording) -> tuple[list[Host], list[Account]]:
    if sum(len(np.unique(process.work.device)) for process in recording.processes) > MAX_GPUS:
        raise InputError(f"{recording.path} has more than the limit of {MAX_GPUS:,} GPUs.")
    hosts = [Host(process, recording) for process in recording.processes]
    return hosts, [account for host in hosts for account in accounts_of(host)]


def within_steps(recording: Recording) -> Recording:
    return replace(recording, processes=[only_the_steps(process, recording.names) for process in recording.processes])


def all_steps(hosts: list[Host], accounts: list[Account]) -> list[dict[str, Any]]:
    """Those of each GPU, or of each process where none used a GPU."""
    if accounts:
        return [step for account in accounts for step in step_figures(account.host, account)]
    return [step for host in hosts for step in step_figures(host, None)]


def _report(recording: Recording, hosts: list[Host], accounts: list[Account]) -> dict[str, Any]:
    devices, steps = [device_figures(account) for account in accounts], all_steps(hosts, accounts)
    summed = ("kernels", "kernel_ns", "nccl_ns", "span_ns", *(f"{part}_ns" for part in PARTS))
    totals = {key: sum(device[key] for device in devices) for key in summed}
    syncs = sync_totals(accounts, recording)

    in_steps_ns = sum(step.get("span_ns", 0) for step in steps)
    has_start_up = 0 < in_steps_ns < totals["span_ns"] * (1 - MIN_SHARE)
    findings = findings_of(hosts_and_accounts(within_steps(recording))[1] if has_start_up else accounts, recording)
    notes = [*recording.notes, *_notes(recording, accounts, findings)]
    if has_start_up:
        share = format_share(in_steps_ns / totals["span_ns"])
        notes.append(f"The findings are about the steps, which take {share} of the time that the tables cover.")
    return {
        "format": FORMAT,
        "input": recording.kind,
        "path": str(recording.path),
        "findings": findings,
        "notes": notes,
        "nsys_version": recording.nsys_version,
        **totals,
        "nccl_share": totals["nccl_ns"] / totals["kernel_ns"] if totals["kernel_ns"] else None,
        "idle_share": totals["idle_ns"] / totals["span_ns"] if totals["span_ns"] else None,
        "devices": devices,
        "steps": steps,
        "idle": idle_totals(accounts, recording, syncs),
        "syncs": syncs,
        "copies": copy_totals([process.work for process in recording.processes]),
        "collectives": collective_totals(accounts),
        "arrivals": arrivals(accounts),
        "ranges": range_totals(recording.processes, recording.names),
        "operators": operator_totals(hosts, recording.names),
        "lines": line_totals(hosts, recording),
        "top_kernels": kernel_totals(recording.processes, recording.names)[:TOP_KERNELS],
    }


def _notes(recording: Recording, accounts: list[Account], findings: list[dict[str, Any]]) -> list[str]:
    notes = []
    if missed := sum(int(np.sum((own.work.kind == KERNEL) & (own.work.call == NOTHING))) for own in accounts):
        notes.append(f"No range has the {counted(missed, 'kernel')} whose launch was not recorded.")
    queued_ns, span_ns = sum(own.idle.causes[QUEUED].total for own in accounts), sum(own.span_ns for own in accounts)
    if queued_ns > span_ns * MIN_SHARE > 0:
        notes.append(
            f"For {format_share(queued_ns / span_ns)} of the time the GPU was idle although work had been launched. "
            "Its kernels may be very short, or it may be shared, wait for another GPU or run what was not recorded."
        )
    has_operators = any(len(process.operators) for process in recording.processes)
    if has_operators and any(found.get("cause") == LAUNCHES for found in findings):
        notes.append("Recording operators slows the host, and stacks slow it more. Without them the GPU waits less.")
    ranks = len({process.rank for process in recording.processes})
    if 1 < ranks < (recording.world_size or 0):
        notes.append(f"These are {ranks:,} of the job's {recording.world_size:,} ranks. Another may be later still.")
    return notes
