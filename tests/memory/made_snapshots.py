"""Snapshots made by hand, for what the allocator here cannot be brought to record."""

import pickle
from pathlib import Path

MIB = 1 << 20


def frames(*places):
    """Innermost first, each as (file, line) or (file, line, function)."""
    return [{"filename": file, "line": line, "name": name[0] if name else "main"} for file, line, *name in places]


def block(mib, stack=(), state="active_allocated"):
    return {"size": mib * MIB, "requested_size": mib * MIB, "state": state, "frames": list(stack)}


def free(mib):
    return block(mib, state="inactive")


def segment(address_mib, *blocks, **extra):
    size = sum(item["size"] for item in blocks)
    return {"device": 0, "address": address_mib * MIB, "total_size": size, "stream": 0, "blocks": list(blocks), **extra}


def entry(action, address_mib, mib, stack=(), **extra):
    return {"action": action, "addr": address_mib * MIB, "size": mib * MIB, "stream": 0, "frames": list(stack), **extra}


def oom(mib, stack=(), free_mib=0, **extra):
    return {"action": "oom", "size": mib * MIB, "device_free": free_mib * MIB, "frames": list(stack), **extra}


def snapshot(segments, *traces, **extra):
    return {"segments": segments, "device_traces": list(traces), **extra}


def saved(content, name="snapshot.pickle"):
    Path(name).write_bytes(content if isinstance(content, bytes) else pickle.dumps(content, 4))
    return Path(name)


def leaking(steps=8, file="/home/me/train.py"):
    """A loop that keeps 100 MiB each step, up to its failure."""
    keep, backward = (
        frames((file, 7)),
        frames(("/env/site-packages/torch/autograd/__init__.py", 3, "backward"), (file, 9)),
    )
    trace = []
    for step in range(steps):
        trace += [entry("segment_alloc", 100 * step, 100), entry("alloc", 100 * step, 100, keep)]
        trace += [entry("alloc", 9000, 1, backward), entry("alloc", 9001, 1)]
        trace += [entry(kind, address, 1) for address in (9000, 9001) for kind in ("free_requested", "free_completed")]
    trace.append(oom(100, keep))
    trace = [{**item, "time_us": at} for at, item in enumerate(trace)]
    return snapshot([*(segment(100 * step, block(100, keep)) for step in range(steps)), segment(9000, free(2))], trace)
