import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchprobe.errors import OptionError
from torchprobe.events import Step
from torchprobe.recording.windows import DueSteps
from torchprobe.schedule import MAX_LENGTH, parse_schedule

HORIZON = 120


def chosen(schedule, stage="train", horizon=HORIZON):
    windows = DueSteps("capture", parse_schedule(schedule))
    return [number for number in range(horizon) if windows.wants(Step(stage, number))]


@pytest.mark.parametrize(
    ("schedule", "steps"),
    [
        ("10:13", [10, 11, 12]),
        ("10-12", [10, 11, 12]),
        ("50", [50]),
        ("every 50", [0, 50, 100]),
        ("10:12 every 100", [10, 11, 110, 111]),
        ("3:5,8", [3, 4, 8]),
        ("validation 0:2, 5", [5]),
        ("always", list(range(HORIZON))),
        ("never", []),
        ("", []),
        (range(4, 10, 2), [4, 6, 8]),
        (lambda step: step.number == 7, [7]),
        (" 10 : 13 ,\r\n", [10, 11, 12]),
        ("'Every  50 Steps'", [0, 50, 100]),
        ("steps 10-12", [10, 11, 12]),
        ("Step 10", [10]),
        ("first 3", [0, 1, 2]),
        ("first 2 steps, at step 9", [0, 1, 9]),
        ("from 3 to 5", [3, 4, 5]),
        ("every step", list(range(HORIZON))),
        ("100,110", [100, 110]),
        ("TRAIN 10\N{EN DASH}12", [10, 11, 12]),
    ],
)
def test_schedules_choose_their_steps(schedule, steps):
    assert chosen(schedule) == steps


@pytest.mark.parametrize("thousand", ["1,000", "1_000", "1k", "1.0K", "1000"])
def test_a_thousand_as_people_type_it(thousand):
    assert chosen(thousand, horizon=3000) == [1000]
    assert chosen(f"every {thousand} steps", horizon=3000) == [0, 1000, 2000]
    assert chosen(f"5, {thousand}:1,002", horizon=3000) == [5, 1000, 1001]


def test_a_stage_applies_to_its_own_part():
    assert chosen("val 0:2, 5", "validation") == [0, 1]


def test_a_timer_chooses_one_step_per_interval(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("torchprobe.recording.windows.time.monotonic", lambda: clock[0])
    windows, due = DueSteps("stats", parse_schedule("every 30min")), []
    for number in range(10):
        clock[0] = number * 600.0
        due += [number] * (windows.wants(Step("train", number)) and windows.wants(Step("train", number)))
    assert due == [3, 6, 9]


@pytest.mark.parametrize(
    ("schedule", "hint"),
    [
        ("3:5,1O:13", "'1o:13' is not a schedule"),
        ("13:10", "holds no steps"),
        ("every 0", "repeats before it ends"),
        ("evry 10", "may mean 'every'"),
        ("every 2,500", "Write 2500 or 2, 500"),
        ("1,500", "ambiguous"),
        ("after 100", "'after' where a stage"),
        ("last 5", "'last' where a stage"),
        ("epoch 2", "'epoch' where a stage"),
        ("every 3 weeks", "unit"),
        (50, '"every 50"'),
        (613, '"10:13"'),
        (1.5, "not float"),
        ("1," * MAX_LENGTH, "the limit is"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_schedule_names_the_bad_part(schedule, hint):
    with pytest.raises(OptionError) as refusal:
        parse_schedule(schedule, "capture")
    assert hint in str(refusal.value)


@st.composite
def parts(draw):
    first, length, slack = draw(st.integers(0, 60)), draw(st.integers(1, 9)), draw(st.integers(0, 30))
    text = draw(st.sampled_from([f"{first}:{first + length}", f"{first}-{first + length - 1}"]))
    if not draw(st.booleans()):
        return text, set(range(first, first + length))
    starts = range(first, HORIZON, length + slack)
    return f"{text} every {length + slack}", {start + offset for start in starts for offset in range(length)}


@given(st.lists(parts(), min_size=1, max_size=4), st.integers(0, HORIZON), st.integers(0, HORIZON))
def test_schedules_agree_with_a_naive_model(pieces, start, stop):
    text = ",".join(text for text, _ in pieces)
    assert chosen(text) == sorted(number for number in set().union(*(s for _, s in pieces)) if number < HORIZON)
    for steps, (_, numbers) in zip(parse_schedule(text).steps, pieces, strict=True):
        assert (steps.first_from(start) in range(start, stop)) == bool(numbers & set(range(start, stop)))


WORDS = [
    "every",
    "slow",
    "never",
    "val",
    "min",
    "h",
    "steps",
    "first",
    "k",
    "000",
    ":",
    "-",
    ",",
    " ",
    "_",
    ".",
    "0",
    "7",
    "9" * 30,
    "\n",
]


@given(st.text(max_size=40) | st.lists(st.sampled_from(WORDS), max_size=10).map("".join))
def test_any_text_is_a_schedule_or_one_clear_line(text):
    try:
        schedule = parse_schedule(text)
    except OptionError as refusal:
        assert "\n" not in str(refusal) and "10:13" in str(refusal)
    else:
        assert parse_schedule(schedule.text).steps == schedule.steps
