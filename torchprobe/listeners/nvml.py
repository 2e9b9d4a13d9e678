"""A GPU's utilisation, power and temperature."""

from collections.abc import Callable
from typing import Any

import pynvml

from torchprobe.log import ignoring

NvmlError = pynvml.NVMLError

_FIGURES: tuple[tuple[str, Callable[[Any], float]], ...] = (
    ("gpu_utilization_percent", lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu),
    ("gpu_power_watts", lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000),
    ("gpu_temperature_celsius", lambda gpu: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU)),
    ("gpu_temperature_celsius", lambda gpu: pynvml.nvmlDeviceGetTemperatureV(gpu, pynvml.NVML_TEMPERATURE_GPU)),
)


def find_gpu(uuid: str) -> Any:
    """NVML's numbering is not CUDA's, so the UUID is the only safe link. Raises `pynvml.NVMLError`."""
    pynvml.nvmlInit()
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError:
        return pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")


def read_figures(gpu: Any) -> dict[str, float]:
    """Those that this GPU supports."""
    figures: dict[str, float] = {}
    for name, read in _FIGURES:
        with ignoring(pynvml.NVMLError, AttributeError):  # newer and older drivers each lack some functions
            figures[name] = figures[name] if name in figures else read(gpu)
    return figures
