"""Reads an Nsight Systems report, or its SQLite export, into the model."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from torchprobe.common.units import counted
from torchprobe.errors import InputError

from . import model
from .database import KERNELS, Export, as_text, open_export
from .export import as_sqlite
from .intervals import NOTHING, Array, groups
from .model import TIME_LIMIT, Calls, Gpu, HostRows, Names, Operators, Process, Ranges, Recording, Rows, Work

WINDOW_DOMAIN = "torchprobe.window"

_NVTX, _CALLS = "NVTX_EVENTS", "CUPTI_ACTIVITY_KIND_RUNTIME"
_COPIES, _MEMSETS, _GRAPHS = (f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("MEMCPY", "MEMSET", "GRAPH_TRACE"))
_TIMES = ("start", "end - start")  # a duration has fewer digits to parse than an end
_IS_RANGE = "eventType in (59, 60, 70, 71)"  # push/pop and start/end, from NVTX and from NVTXT
_IS_DOMAIN = "eventType = 75"
# A global id holds the thread in its lowest 24 bits, and the pid in the next 24.
_ID_BITS = 24
_ID_MASK = 2**_ID_BITS - 1
# What `emit_nvtx` puts after an operator's name.
_OPERATOR_COUNTERS = re.compile(r", (?:seq|op_id) = [0-9]+|, input_op_ids = \[[^]]*\]")
_OPERATOR_SHAPES = ", sizes = "
_API_VERSION = re.compile(r"_v[0-9]+$")
# The values of ENUM_CUDA_MEMCPY_OPER, which has further kinds for arrays, peers and unified memory.
_COPY_KINDS = {
    model.HOST_TO_DEVICE: (1, 3, 11),
    model.DEVICE_TO_HOST: (2, 4, 12),
    model.DEVICE_TO_DEVICE: (5, 6, 7, 8, 10, 13),
}
_MEMORY_KINDS = {model.PAGEABLE: 0, model.PINNED: 1}  # of ENUM_CUDA_MEM_KIND


def read_nsys(path: Path) -> Recording:
    recording = Recording("nsys", path)
    with as_sqlite(path) as database, open_export(database, path) as export, ThreadPoolExecutor(1) as pool:
        # The calls are half of what there is to read, and SQLite lets go of the GIL while it reads them.
        call_columns = pool.submit(_call_columns, database, path)
        recording.nsys_version = export.version()
        work_owner, work, graphs = _work(export, recording.names)
        range_owner, ranges, shapes = _ranges(export, recording.names, path, last_work=int(work.end.max(initial=0)))
        call_owner, calls = _calls(export, recording.names, call_columns.result())
        gpus = _gpus(export)
    is_operator = shapes != NOTHING
    operators = Operators(ranges.start, ranges.end, ranges.name, ranges.thread, shapes).take(is_operator)
    ranges_of, operators_of = _by_process(range_owner, ranges), _by_process(range_owner[is_operator], operators)
    calls_of, work_of = _by_process(call_owner, calls), _by_process(work_owner, work)
    owners = np.union1d(range_owner, work_owner).tolist()
    if len(owners) > model.MAX_GPUS:
        raise InputError(f"{path} has more than the limit of {model.MAX_GPUS:,} processes.")
    for owner in owners:
        own_calls = calls_of(owner)
        launched = model.with_launches(work_of(owner), own_calls)
        tables = (ranges_of(owner), operators_of(owner), HostRows.empty(), own_calls, launched)
        recording.processes.append(Process(owner & _ID_MASK, None, path, *tables, gpus))
    recording.notes += _notes(len(ranges) > 0, len(work) > 0, graphs, recording.nsys_version)
    return recording


def _by_process[Table: Rows](owner: Array, table: Table) -> Callable[[int], Table]:
    rows = dict(groups(owner))
    return lambda process: table if len(rows) == 1 and process in rows else table.take(rows.get(process, owner[:0]))


def _in_bounds(start: Array, end: Array) -> tuple[Array, Array]:
    start = start.clip(-TIME_LIMIT, TIME_LIMIT)
    return start, end.clip(start, TIME_LIMIT)


def _named(export: Export, names: Names, ids: Array, tidy: Callable[[str], str] = str) -> Array:
    """Turns the export's string ids into the numbers of names."""
    distinct = np.unique(ids)
    texts = export.strings(set(distinct.tolist()))
    numbers = np.array([names.number(tidy(texts.get(key, ""))) for key in distinct.tolist()], np.int64)
    return np.take(numbers, np.searchsorted(distinct, ids))


def _work(export: Export, names: Names) -> tuple[Array, Work, int]:
    """The process of each piece of work, the work, and how many of the pieces are whole graphs."""

    def read(table: str, kind: int, *more: str) -> tuple[Array, Work, list[Array]]:
        place = (f"ifnull(globalPid, 0) >> {_ID_BITS}", "deviceId", export.column_or(table, "correlationId", NOTHING))
        owner, device, correlation, start, duration, *rest = export.integers(table, *place, *_TIMES, *more)
        zero = np.zeros(len(start), np.int64)
        return (
            owner,
            Work(*_in_bounds(start, start + duration), zero, device, zero + kind, correlation, zero, zero, zero),
            rest,
        )

    kernel_owner, kernels, ids = read(
        KERNELS, model.KERNEL, "shortName", export.column_or(KERNELS, "demangledName", "shortName")
    )
    kernels.name, kernels.full_name = (_named(export, names, column) for column in ids)

    details = (export.column_or(_COPIES, column, NOTHING) for column in ("bytes", "copyKind", "srcKind", "dstKind"))
    copy_owner, copies, (size, copy_kind, source, target) = read(_COPIES, model.OTHER_WORK, *details)
    for kind, values in _COPY_KINDS.items():
        copies.kind[np.isin(copy_kind, values)] = kind
    on_host = np.where(copies.kind == model.HOST_TO_DEVICE, source, target)
    copies.host_memory = np.select([on_host == value for value in _MEMORY_KINDS.values()], list(_MEMORY_KINDS))
    copies.bytes = size.clip(min=0)

    memset_owner, memsets, _ = read(_MEMSETS, model.OTHER_WORK)
    graph_owner, graphs, _ = read(_GRAPHS, model.OTHER_WORK)
    parts = (kernels, copies, memsets, graphs)
    work = Work(*(np.concatenate([getattr(part, column.name) for part in parts]) for column in fields(Work)))
    return np.concatenate([kernel_owner, copy_owner, memset_owner, graph_owner]), work, len(graphs)


def _call_columns(database: Path, path: Path) -> Array:
    with open_export(database, path) as export:
        columns = ("globalTid", "correlationId", "start", "ifnull(end - start, 0)")
        known = "globalTid is not null and correlationId is not null"
        return export.integers(_CALLS, *columns, export.column_or(_CALLS, "nameId", NOTHING), condition=known)


def _calls(export: Export, names: Names, columns: Array) -> tuple[Array, Calls]:
    thread, correlation, start, duration, name = columns
    name = _named(export, names, name, tidy=lambda text: _API_VERSION.sub("", text))
    return thread >> _ID_BITS, Calls(*_in_bounds(start, start + duration), name, thread & _ID_MASK, correlation)


def _ranges(export: Export, names: Names, path: Path, last_work: int) -> tuple[Array, Ranges, Array]:
    """The process of each range, the ranges, and their shapes, which are NOTHING unless the range is an operator."""
    naming = f"globalTid >> {_ID_BITS}, ifnull(domainId, 0), {as_text('text')}, textId"
    keys: dict[tuple[Any, ...], int] = {}
    key_of_row = np.fromiter(
        (keys.setdefault(row, len(keys)) for row in export.select(_NVTX, naming, _IS_RANGE)), np.int64
    )
    domains = list(export.select(_NVTX, naming, _IS_DOMAIN))
    registered = export.strings({row[3] for row in chain(keys, domains)})
    domain_names = {(process, domain): text or registered.get(key, "") for process, domain, text, key in domains}
    labels = []
    for process, domain, text, key in keys:
        plain, counters = _OPERATOR_COUNTERS.subn("", text or registered.get(key, ""))
        name, _, sizes = plain.partition(_OPERATOR_SHAPES) if counters else (plain, "", "")
        in_domain = names.number(domain_names.get((process, domain), ""))
        labels.append((names.number(name), in_domain, names.number(sizes) if counters else NOTHING))
    name_of, domain_of, shapes = np.array(labels, np.int64).reshape(-1, 3)[key_of_row].T

    number = export.column_or(_NVTX, "int64Value", export.column_or(_NVTX, "uint64Value", NOTHING))
    columns = ("ifnull(globalTid, 0)", "start", f"ifnull(end, {TIME_LIMIT})", number)
    thread, start, end, payload = export.integers(_NVTX, *columns, condition=_IS_RANGE)
    if len(start) != len(key_of_row):
        raise InputError(f"{path} is damaged: {_NVTX} reads differently each time.")
    closed = end < TIME_LIMIT
    last_seen = max(last_work, int(start.max(initial=0)), int(end[closed].max(initial=0)))
    ranges = Ranges(
        *_in_bounds(start, np.where(closed, end, last_seen)), name_of, thread & _ID_MASK, domain_of, payload
    )
    kept = ~np.isin(domain_of, [key for key in np.unique(domain_of).tolist() if names[key] == WINDOW_DOMAIN])
    return thread[kept] >> _ID_BITS, ranges.take(kept), shapes[kept]


def _gpus(export: Export) -> dict[int, Gpu]:
    table = "TARGET_INFO_GPU"
    number, name, major = (export.column_or(table, column, "null") for column in ("id", "name", "computeMajor"))
    rows = export.select(table, f"{number} | 0, {as_text(name)}, {major} | 0")
    return {device: Gpu(text or "", generation) for device, text, generation in rows}


def _notes(has_ranges: bool, used_gpu: bool, graphs: int, version: str | None) -> list[str]:
    notes = []
    if not has_ranges:
        nvtx = next((found.version for found in metadata.distributions(name="nvtx")), "not installed")
        notes.append(
            "The report has no NVTX ranges. It needs `-t nvtx`, NVTX_DISABLE unset, and an nsys as recent as nvtx. "
            f"Exported by nsys {version or 'of unknown version'}; nvtx here is {nvtx}."
        )
    if not used_gpu:
        notes.append("The report has no GPU work, so it gives host time only. Kernels need a GPU and `-t cuda`.")
    if graphs:
        notes.append(
            f"The kernels of {counted(graphs, 'CUDA graph run')} are hidden. --cuda-graph-trace=node shows them."
        )
    return notes
