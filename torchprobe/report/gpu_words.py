"""The words and colours that a capture's text and page use for the entries of the account."""

from torchprobe.analysis.gpu.account import COMPUTE, EXPOSED_NCCL, IDLE
from torchprobe.analysis.gpu.idle import DATA, HOST, LAUNCHES, QUEUED, SYNC
from torchprobe.analysis.gpu.timeline import BLOCKED, OPERATOR, RANGE

PARTS = {
    COMPUTE: "compute",
    "host_to_device": "copy to GPU",
    "device_to_host": "copy to host",
    "device_to_device": "copy on GPU",
    EXPOSED_NCCL: "only NCCL",
    IDLE: "idle",
}
CAUSES = {
    LAUNCHES: "launching kernels",
    HOST: "other host work",
    DATA: "waiting for data",
    SYNC: "after a sync",
    QUEUED: "between queued kernels",
}
COLORS = {
    COMPUTE: "#009e73",
    "host_to_device": "#0072b2",
    "device_to_host": "#56b4e9",
    "device_to_device": "#7fcdbb",
    EXPOSED_NCCL: "#cc79a7",
    IDLE: "#b4bac2",
    LAUNCHES: "#e69f00",
    HOST: "#8c6d31",
    DATA: "#f0e442",
    SYNC: "#d55e00",
    QUEUED: "#b4bac2",
    RANGE: "#dbe5f1",
    OPERATOR: "#a9bcd4",
    BLOCKED: "#d55e00",
}
