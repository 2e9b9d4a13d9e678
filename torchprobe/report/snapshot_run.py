"""A healthy run's GPU memory, as lines and tables for the run's summary, report and page."""

from typing import Any

from torchprobe.analysis.snapshot.balance import imbalance
from torchprobe.common.units import format_bytes, format_share

from .sections import Table
from .snapshot_text import made_of


def gpu_memory_lines(memory: dict[str, Any]) -> list[str]:
    """The first two are enough for a summary."""
    peak, usable = format_bytes(memory["peak_bytes"]), format_bytes(memory["usable_bytes"])
    lines = [f"GPU memory peaks at {peak} of {usable} in step {memory['step']}: {made_of(memory['categories'])}."]
    batch, largest = memory["batch_size"], memory["largest_batch"]
    if largest and largest > batch:
        lines.append(f"A batch of {largest:,} would fit on this GPU; it is {batch:,} now.")
    elif largest:
        lines.append(f"The batch of {batch:,} is about the largest that fits on this GPU.")
    return lines + imbalance("rank", memory["peak_bytes_by_rank"])


def gpu_memory_tables(memory: dict[str, Any]) -> list[Table]:
    peak, savings = max(memory["peak_bytes"], 1), memory["savings"]

    def rows(sizes: list[tuple[str, int | None]]) -> list[list[str]]:
        return [[name, format_bytes(size), format_share(size / peak)] for name, size in sizes if size]

    changes = [("activation checkpointing", savings["checkpoint_activations"]), ("bf16 autocast", savings["bf16"])]
    changes += [(f"sharding over {ranks} ranks", size) for ranks, size in savings["shard"].items()]
    step = f"{memory['stage']} step {memory['step']}"
    tables = [
        Table(
            f"GPU memory at the peak of {step}",
            ["category", ">memory", ">share"],
            rows([*memory["categories"].items()]),
        ),
        Table(
            "Activations at the peak",
            ["module", ">memory", ">share"],
            rows([(row["module"], row["bytes"]) for row in memory["modules"]]),
        ),
        Table("What would lower the peak", ["change", ">saves about", ">share"], rows(changes)),
    ]
    return [table for table in tables if table.rows]
