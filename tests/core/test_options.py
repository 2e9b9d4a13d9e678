import copy
import pickle
from pathlib import Path

import pytest
from support import rows

import torchprobe as tp
from torchprobe import options
from torchprobe.errors import OptionError


def test_a_flag_beats_the_environment_which_beats_the_code(monkeypatch):
    code = {"capture": tp.Nsight("1", emit_nvtx=True)}
    monkeypatch.setenv("TORCHPROBE_CAPTURE", "2")
    assert options.resolve(code)[0].schedules["capture"].text == "2"
    monkeypatch.setitem(options.flags, "capture", "3")
    resolved, notices = options.resolve(code)
    assert resolved.schedules["capture"].text == "3" and resolved.capture.emit_nvtx
    assert notices == ["--capture=3 overrides capture='1' in the code"]


def test_an_override_is_logged_once(monkeypatch, warnings):
    monkeypatch.setenv("TORCHPROBE_STATS", "always")
    with tp.Probe(output="run", stats="never") as probe:
        list(probe.steps(range(2)))
    assert len(warnings()) == 1 and len(rows("run", "stats")) == 4


@pytest.mark.parametrize(("code", "variable"), [(True, "0"), (False, " Yes "), (None, "TRUE"), (None, "1")])
def test_disable_wins_from_anywhere(monkeypatch, code, variable):
    monkeypatch.setenv("TORCHPROBE_DISABLE", variable)
    with tp.Probe(disable=code, capture="0") as probe:
        for _ in probe.steps(range(2)):
            with tp.step(), tp.span("forward"), tp.capture():
                tp.count(samples=1)
    assert not list(Path().iterdir())


def test_an_empty_variable_is_unset(monkeypatch):
    for name in ("STATS", "MEMORY", "RANKS", "OUTPUT", "DISABLE"):
        monkeypatch.setenv(f"TORCHPROBE_{name}", " ")
    assert options.resolve({}) == (options.Options(schedules=options.resolve({})[0].schedules), [])


@pytest.mark.parametrize("ranks", ["0,2,3", " 0, 2 - 3", "[0, 2, 3]", "0 2:4", [0, 2, 3], {0, 2, 3}])
def test_ranks_as_people_write_them(ranks):
    resolved = options.resolve({"ranks": ranks})[0]
    assert [rank for rank in range(6) if resolved.selects(rank)] == [0, 2, 3]


def test_a_misspelt_variable_gets_a_suggestion(monkeypatch, warnings):
    monkeypatch.setenv("TORCHPROBE_CAPUTRE", "3")
    tp.Probe()
    assert "Did you mean TORCHPROBE_CAPTURE?" in warnings()[0]


@pytest.mark.parametrize(
    "wrong",
    [
        {"stats": 50},
        {"capture": tp.Nsight("5:2")},
        {"memory": "maybe"},
        {"ranks": "first"},
        {"ranks": []},
        {"output": "s3://bucket/run"},
        {"listeners": [tp.Listener]},
        {"logger": 3},
        {"peak_flops": "fast"},
        {"start_step": -1},
    ],
    ids=str,
)
def test_a_wrong_option_fails_at_construction(wrong):
    with pytest.raises(OptionError, match=next(iter(wrong))):
        tp.Probe(**wrong)


def test_a_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("TORCHPROBE_TRACE", "soon")
    with pytest.raises(OptionError, match="TORCHPROBE_TRACE: 'soon'"):
        tp.Probe()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda probe: pickle.loads(pickle.dumps(probe))])
def test_a_running_probe_can_be_copied(clone):
    with tp.Probe(output="run", memory=tp.Memory(max_entries=10)) as probe:
        list(probe.steps(range(2)))
        twin = clone(probe)
    with twin:
        list(twin.steps(range(1)))
    assert [row["step"] for row in rows("run")] == [0, 1, 2]
