"""The report on a capture or trace, and the comparison of two."""

from pathlib import Path

from torchprobe.analysis.gpu.summary import analyse_capture
from torchprobe.errors import InputError

from .gpu_text import capture_text
from .views import Views


def views(path: Path) -> Views:
    def html(folder: Path) -> str:
        from .gpu_page import capture_html

        return capture_html(capture)

    capture = analyse_capture(path)
    return Views(capture, capture_text, html)


def comparison(before: Path, after: Path, threshold_percent: float) -> Views:
    raise InputError(f"{before} and {after} are captures, which cannot be compared.")
