"""The report on a run directory, and the comparison of two."""

from pathlib import Path

from torchprobe.analysis.compare import compare_runs
from torchprobe.analysis.run.attachments import add_attachments
from torchprobe.analysis.run.job import RunAnalysis, analyse_steps
from torchprobe.analysis.run.parallel import reading_processes
from torchprobe.analysis.run.rank_tables import table_bytes
from torchprobe.analysis.run.records import Reader
from torchprobe.rundir.layout import find_run, rank_folders

from .progress_bar import progress_bar
from .run_text import comparison_text, run_text
from .views import Views


def views(path: Path) -> Views:
    def html(folder: Path) -> str:
        from .run_page import run_html

        return run_html(analysis, folder)

    analysis = _analyse_run(path, with_files=True)
    return Views(analysis.report, run_text, html)


def comparison(before: Path, after: Path, threshold_percent: float) -> Views:
    changes = compare_runs(_analyse_run(before).report, _analyse_run(after).report, threshold_percent)
    return Views(changes, comparison_text)


def _analyse_run(path: Path, with_files: bool = False) -> RunAnalysis:
    directory = find_run(path)
    folders = rank_folders(directory)
    total_bytes = sum(map(table_bytes, folders))
    with reading_processes(total_bytes) as processes, progress_bar(total_bytes) as advance:
        analysis = analyse_steps(directory, folders, Reader(on_read=advance, processes=processes))
    if with_files:
        add_attachments(analysis.report, folders)
    return analysis
