"""The report on a run directory, and the comparison of two."""

from pathlib import Path

from torchprobe.analysis.compare import compare_runs
from torchprobe.analysis.run.attachments import add_captures, add_gpu_memory, add_oom_findings, add_sources, add_state
from torchprobe.analysis.run.job import RunAnalysis, analyse_steps
from torchprobe.analysis.run.parallel import reading_processes
from torchprobe.analysis.run.rank_tables import table_bytes
from torchprobe.analysis.run.records import Reader
from torchprobe.rundir.layout import RankFolder, find_run, rank_folders

from .progress_bar import progress_bar
from .run_text import comparison_text, run_text
from .views import Views


def views(path: Path) -> Views:
    """`path` is a run directory, one rank's folder, or a folder of runs, of which the newest is taken."""

    def html(folder: Path) -> str:
        from .run_page import run_html

        return run_html(analysis, oom_snapshots, folder)

    analysis, folders = _analyse_run(path)
    add_state(analysis.report, folders)
    add_gpu_memory(analysis.report, folders)
    add_captures(analysis)
    oom_snapshots = add_oom_findings(analysis.report)
    return Views(analysis.report, run_text, html)


def comparison(before: Path, after: Path, threshold_percent: float) -> Views:
    old, new = (_analyse_run(path)[0].report for path in (before, after))
    return Views(compare_runs(old, new, threshold_percent), comparison_text)


def _analyse_run(path: Path) -> tuple[RunAnalysis, list[RankFolder]]:
    directory = find_run(path)
    folders = rank_folders(directory)
    total_bytes = sum(map(table_bytes, folders))
    with reading_processes(total_bytes) as processes, progress_bar(total_bytes) as advance:
        analysis = analyse_steps(directory, folders, Reader(on_read=advance, processes=processes))
    add_sources(analysis)
    return analysis, folders
