import asyncio
import enum
import inspect
import pickle
import time

import pytest
from loops import captures
from support import nvtx_ranges, rows, script, torchprobe

import torchprobe as tp
from torchprobe.errors import OptionError
from torchprobe.events import MAX_SPAN_NAMES
from torchprobe.recording import spans


def spans_of(work):
    with tp.Probe(output="run"), tp.step():
        work()
    return rows("run")[-1]["spans"]


def test_decorators_keep_the_signature_and_work_on_methods():
    class Thing:
        @tp.span
        def method(self, x: int, *, y: str = "y") -> str:
            """Doc."""
            return y * x

        @tp.span("named", domain="init")
        @staticmethod
        def static(x):
            return x

        @tp.span(color="pink")
        @classmethod
        def made(cls):
            return cls

    assert str(inspect.signature(Thing().method)) == "(x: int, *, y: str = 'y') -> str"
    assert (Thing().method(2), Thing().static(3), Thing().made(), Thing.method.__doc__) == ("yy", 3, Thing, "Doc.")
    assert set(spans_of(lambda: (Thing().method(1), Thing.static(1), Thing.made()))) == {"method", "named", "made"}


def test_a_generator_is_covered_while_it_works_and_keeps_its_protocol():
    @tp.span
    def echo():
        time.sleep(0.02)
        try:
            assert (yield 1) == "sent"
            yield 2
        except KeyError:
            yield 3
        return "done"

    def work():
        generator = echo()
        assert [next(generator), generator.send("sent"), generator.throw(KeyError())] == [1, 2, 3]
        with pytest.raises(StopIteration, match="done"):
            next(generator)
        abandoned = echo()
        next(abandoned)
        abandoned.close()

    assert inspect.isgeneratorfunction(echo) and spans_of(work)["echo"][1] >= 40e6


def test_coroutines_and_async_generators_are_covered():
    @tp.span
    async def produce():
        await asyncio.sleep(0.02)
        yield 1

    @tp.span
    async def consume():
        return [item async for item in produce()]

    async def both():
        assert await asyncio.gather(consume(), consume()) == [[1], [1]]

    totals = spans_of(lambda: asyncio.run(both()))
    assert inspect.iscoroutinefunction(consume) and inspect.isasyncgenfunction(produce)
    assert totals["consume"][0] == 2 and totals["consume"][1] >= totals["produce"][1] >= 38e6


def test_a_span_made_earlier_works_later_and_survives_pickle():
    kept = pickle.loads(pickle.dumps(tp.span("kept", category="c", payload=1)))

    def work():
        with kept, kept:
            pass

    assert spans_of(work)["kept"][0] == 2


def test_any_name_is_text():
    class Name(str, enum.Enum):  # noqa: UP042 (its str() is not its value)
        LOAD = "load"

    def work():
        for name in ("a{b}", "line\nbreak", "\udc80", 7, Name.LOAD):
            with tp.span(name, domain=Name.LOAD):
                tp.mark(name)

    assert set(spans_of(work)) == {"a{b}", "line\nbreak", "?", "7", "load"}


def test_an_unknown_colour_is_refused():
    with pytest.raises(OptionError, match="not a colour"):
        tp.span("x", color="grene")


def test_names_that_never_repeat_stay_bounded():
    def work():
        for number in range(120_000):
            with tp.span(f"item {number}"):
                pass

    totals = spans_of(work)
    assert len(totals) == MAX_SPAN_NAMES + 1 and sum(count for count, _ in totals.values()) == 120_000
    assert len(spans._cache) <= MAX_SPAN_NAMES


@pytest.mark.nsys
def test_ranges_as_nsight_sees_them():
    source = """
        import contextlib, gc, threading, numpy, torchprobe as tp
        def elsewhere():
            with tp.span("thread"): pass
        @tp.span
        def fails(): raise KeyError
        with tp.capture():
            with tp.span("outside"): pass
            with tp.step("validation"):
                with tp.span("inherits"), tp.span("own", domain="checkpoint", category="io", payload=numpy.int64(7)):
                    tp.mark("instant", domain="mine", color="#102030", payload=0.5)
                with contextlib.suppress(KeyError): fails()
                with tp.span("optimizer"), tp.span("forward"): pass
                thread = threading.Thread(target=elsewhere); thread.start(); thread.join()
                gc.collect()
    """
    torchprobe("run", "--capture=triggered", "--output=run", script(source))
    [capture] = captures()
    ranges = nvtx_ranges(capture)
    by_name = {found.name: found for found in ranges}
    looks = {name: (found.domain, found.color & 0xFFFFFF) for name, found in by_name.items()}
    assert looks["outside"][0] == "torchprobe"
    assert looks["step"] == looks["inherits"] == looks["thread"] == looks["gc"] == ("validation", 0x0000FF)
    assert (looks["own"], by_name["own"].category, by_name["own"].payload) == (("checkpoint", 0xFFA500), "io", 7)
    assert (looks["instant"], by_name["instant"].payload, by_name["instant"].end) == (("mine", 0x102030), 0.5, None)
    assert by_name["fails"].end < by_name["forward"].start
    phases = [found for found in ranges if found.name in ("optimizer", "forward")]
    assert [found.name for found in phases] == ["optimizer", "forward", "optimizer"]
    assert phases[0].end <= phases[1].start and phases[1].end <= phases[2].start
