import os
import pickle
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote

import pytest
from support import python
from synthetic_captures import write_export
from synthetic_runs import compared, report_json, report_text, sampled_run, steps, synchronised, write_run

from torchprobe.common import units
from torchprobe.errors import InputError
from torchprobe.report import progress_bar
from torchprobe.report.summary import closing_summary

HOSTILE = "<script>$\\x{$ [red]{{7*7}}\x1b[2J\u202e\n日"
SHOWN = "<script>$\\x{$ [red]{{7*7}}\\x1b[2J\\u202e\\n日"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.charts, self.text = set(), [], [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]
        self.charts += [value for name, value in attributes if name == "aria-label"]

    def handle_data(self, data):
        self.text += data


def test_a_runs_page_is_offline_and_links_to_its_files():
    ranks = synchronised([steps(seed=0), steps(seed=1, data=40)])
    run = write_run(*([step | {"rss_bytes": 2**30} for step in rank] for rank in ranks), name="a run #1")
    files = [run / "rank1/trace-train-3-4.json", run / "rank1/snapshot-train-10.pickle"]
    for file in (*files, run / "rank1/.unfinished.nsys-rep"):
        file.touch()
    report_text(run, "pages/new/report.html")
    page = Page("pages/new/report.html")
    assert page.charts == [
        "The wall time by part",
        "Step time by phase",
        "Time in data, by rank and step",
        "Memory by step",
    ]
    assert all(words in page.text for words in ("straggler", "p99", "Slowest steps", "host resident"))
    outward = {Path("pages/new", unquote(link)).resolve() for link in page.links if not link.startswith(("#", "data:"))}
    assert outward == {file.resolve() for file in files}
    assert not page.tags & {"script", "iframe"}


def test_a_page_stays_small_for_many_ranks_and_steps():
    report_text(write_run(steps(5000), *[steps(10)] * 200), "page.html")
    assert Path("page.html").stat().st_size < 500_000
    assert "slowest of each 2" in Page("page.html").text


def test_users_text_stays_text():
    run = [step | {"spans": {HOSTILE: [1, 10]}} for step in steps(stage=HOSTILE[:12])]
    run[57].update(forward=2000, spans={HOSTILE: [1, 2e9]})
    directory = write_run(run, run, name=HOSTILE, device=HOSTILE, versions={"torch": HOSTILE})
    (directory / "rank0" / f"trace-{HOSTILE[:20]}.json").touch()
    capture = write_export(
        [(1, HOSTILE, 0, 5, 1)], [(1, HOSTILE, 1, 2, 3)], domains=[(1, 1, HOSTILE)], name=f"{HOSTILE}.db"
    )
    for path in (directory, capture):
        text = report_text(path, "page.html")
        page = Page("page.html")
        assert SHOWN in text and SHOWN in page.text and "script" not in page.tags
        assert not re.search("[\x1b\u202e]", text + page.text)
    for text in (closing_summary(directory), compared(directory, directory, as_json=False)[1]):
        assert SHOWN in text and "\x1b" not in text
    assert HOSTILE in report_json(directory)["stages"][HOSTILE[:12]]["spans"]


def test_the_flame_graph_zooms_and_is_searched_in_a_browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    main = ("train.py", 9, "main")
    stacks = [[main, ("train.py", 3, "plot")]] * 3 + [[main, ("train.py", 5, "</script><b>upload")]]
    report_text(sampled_run(stacks, 48, other=34.01), "page.html")
    # The page runs no script but its own, so a page around it does the clicking.
    Path("user.html").write_text(
        """<iframe src="page.html" onload="
        const page = this.contentDocument, box = (text) => page.querySelector(`[title*='${text}']`);
        const search = page.getElementById('flame-search');
        search.value = 'PLOT';
        search.dispatchEvent(new Event('input'));
        box('upload').click();
        const seen = [page.getElementById('flame-status').textContent, box('upload').style.width, box('plot').hidden];
        page.getElementById('flame-reset').click();
        document.title = [...seen, box('upload').style.width, box('plot').className].join('|');
        "></iframe>"""
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --user-data-dir=profile --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = [chromium, *flags.split(), Path("user.html").absolute().as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert "<title>Matches take 37.5% of the time.|100%|true|25%|user found</title>" in shown


def test_a_spike_that_the_chart_cuts_off_is_marked():
    run = steps()
    run[40]["other"] = 300
    report_text(write_run(run), "page.html")
    assert re.search(r"cut off, up to 33\d ms", Page("page.html").text)


def test_html_does_not_overwrite_a_file_of_another_kind():
    capture = write_export()
    with pytest.raises(InputError, match="would overwrite"):
        report_text(capture, capture)
    with pytest.raises(InputError, match="Is a directory"):
        report_text(capture, ".")


def test_a_large_run_shows_its_progress(monkeypatch, capsys):
    run = write_run(*[steps(20)] * 20)
    report_json(run)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress_bar, "MIN_BYTES", 1000)
    report_json(run)
    assert re.search("Reading .* KiB .* 100%", capsys.readouterr().err)


def test_each_input_imports_only_what_it_needs():
    Path("snapshot.pickle").write_bytes(pickle.dumps({"segments": [], "device_traces": []}))
    code = """
import pathlib, sys
from torchprobe.report.commands import report
for path in sys.argv[1:]:
    report(pathlib.Path(path), False, None)
    print(sorted({"jinja2", "matplotlib", "numpy", "rich", "torch"} & set(sys.modules)), file=sys.stderr)
"""
    done = python("-c", code, "snapshot.pickle", write_run(steps()), write_export(), env={"PYTHONIOENCODING": "ascii"})
    assert done.stderr.splitlines() == ["[]", "['numpy', 'rich']", "['numpy', 'rich']"]


def test_units():
    assert [units.format_ms(ms) for ms in (0, 0.00004, 0.25, 9.999, 2500)] == [
        "0",
        "40 ns",
        "250 µs",
        "10.0 ms",
        "2.50 s",
    ]
    assert [units.format_bytes(size) for size in (512, 1536, 80 << 30)] == ["512 B", "1.50 KiB", "80.0 GiB"]
    assert units.printable("abcdefghijkl", 7) == "abc…jkl"
