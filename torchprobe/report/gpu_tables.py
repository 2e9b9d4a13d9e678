"""The tables of an Nsight capture's report."""

from typing import Any

from torchprobe.common.units import counted, format_ns, format_share

from .sections import Table, left_out

MAX_DEVICES = 16


def setting(report: dict[str, Any]) -> str:
    text = counted(sum(entry["count"] for entry in report["ranges"]), "NVTX range")
    if report["kernels"]:
        text += f", {counted(report['kernels'], 'kernel')} taking {format_ns(report['kernel_ns'])}"
    if report["idle_share"] is not None:
        text += f", GPU idle {format_share(report['idle_share'])}"
    if report["nccl_ns"]:
        text += f", NCCL {format_share(report['nccl_share'] or 0)} of kernel time"
    return text


def tables(report: dict[str, Any], shown: int) -> list[Table]:
    def on_gpu(count: int, kernel_ns: int) -> list[str]:
        share = format_share(kernel_ns / (report["kernel_ns"] or 1))
        return [f"{count:,}", format_ns(kernel_ns), share] if report["kernels"] else [""] * 3

    ranges = [
        [
            entry["name"] or "(unnamed)",
            entry["domain"],
            f"{entry['count']:,}",
            format_ns(entry["host_ns"]),
            *on_gpu(entry["kernels"], entry["kernel_ns"]),
        ]
        for entry in report["ranges"][:shown]
    ]
    kernels = [[entry["name"], *on_gpu(entry["count"], entry["kernel_ns"])] for entry in report["top_kernels"][:shown]]
    devices = [
        [
            str(entry["device"]),
            str(entry["pid"]),
            format_ns(entry["busy_ns"]),
            format_ns(entry["idle_ns"]),
            format_share(entry["idle_ns"] / (entry["span_ns"] or 1)),
            format_ns(entry["exposed_nccl_ns"]) if report["nccl_ns"] else "",
        ]
        for entry in report["devices"][:MAX_DEVICES]
    ]
    return [
        Table(
            "Ranges",
            ["range", "domain", ">count", ">host time", ">kernels", ">kernel time", ">share"],
            ranges,
            left_out(len(report["ranges"]), shown),
        ),
        Table("Top kernels", ["kernel", ">count", ">kernel time", ">share"], kernels),
        Table(
            "GPUs, from first work to last",
            [">GPU", ">pid", ">busy", ">idle", ">idle share", ">only NCCL"],
            devices,
            left_out(len(report["devices"]), MAX_DEVICES),
        ),
    ]
