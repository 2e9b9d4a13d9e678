"""A GPU's utilisation, power and temperature."""

from contextlib import suppress
from typing import Any

import pynvml

NvmlError = pynvml.NVMLError

_FIGURES = {
    "gpu_utilization_percent": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
    "gpu_power_watts": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "gpu_temperature_celsius": lambda gpu: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
}


def find_gpu(uuid: str) -> Any:
    """NVML's numbering is not CUDA's, so the UUID is the only safe link. Raises `pynvml.NVMLError`."""
    pynvml.nvmlInit()
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError:
        return pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")


def read_figures(gpu: Any) -> dict[str, float]:
    """Those that this GPU supports."""
    figures = {}
    for name, read in _FIGURES.items():
        with suppress(pynvml.NVMLError):
            figures[name] = read(gpu)
    return figures
