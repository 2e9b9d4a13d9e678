"""The report on a capture or trace, and the comparison of two."""

from pathlib import Path

from torchprobe.analysis.gpu.comparison import compare_captures
from torchprobe.analysis.gpu.reading import bytes_to_read
from torchprobe.analysis.gpu.summary import capture_with_timeline

from .gpu_text import capture_comparison_text, capture_text
from .progress_bar import progress_bar
from .views import Views


def views(path: Path) -> Views:
    def html(folder: Path) -> str:
        from .gpu_page import capture_html

        return capture_html(capture.report, capture.timeline)

    with progress_bar(bytes_to_read(path)) as advance:
        capture = capture_with_timeline(path, advance)
    return Views(capture.report, capture_text, html)


def comparison(before: Path, after: Path, threshold_percent: float) -> Views:
    with progress_bar(bytes_to_read(before) + bytes_to_read(after)) as advance:
        return Views(compare_captures(before, after, threshold_percent, advance), capture_comparison_text)
