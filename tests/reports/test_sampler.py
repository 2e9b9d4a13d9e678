"""The job cannot tell that it is sampled, and what is stored stays bounded and holds no value."""

import gc
import sys
import threading
import weakref

import pytest
from support import python, script, torchprobe
from synthetic_runs import report_json

from torchprobe.common.thread_stacks import stack_of
from torchprobe.lines import stack_numbers
from torchprobe.lines.compilations import without_values


@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
def test_the_job_is_as_under_python(start_method):
    path = script(
        """
        import gc, os, random, sys, time, torch
        from sys import getswitchinterval as read_directly

        class Samples(list):
            def __getitem__(self, index):
                time.sleep(0.02)
                return torch.tensor([random.random(), sys.getswitchinterval()])

        if __name__ == "__main__":
            torch.manual_seed(0), random.seed(0)
            lines_traced = []
            sys.settrace(lambda frame, *_: lines_traced.append(1) if frame.f_code.co_name == "marker" else None)
            def marker(): pass
            model = torch.nn.Linear(2, 2)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            loader = torch.utils.data.DataLoader(Samples(range(30)), num_workers=1, multiprocessing_context=sys.argv[1])
            for step, batch in enumerate(loader):
                model(batch).sum().backward()
                optimizer.step()
                marker()
                if step == 8:
                    saved = sys.getswitchinterval()
                    sys.setswitchinterval(0.5)
                    sys.setswitchinterval(saved)
                if step == 12 and not os.fork():
                    os._exit(read_directly() != 0.005)
                if step == 20:
                    sys.setswitchinterval(0.002)
                    gc.disable()
                print(batch.tolist(), random.random(), sys.getswitchinterval(), gc.isenabled())
                if step == 12:
                    print(os.wait()[1])
            print(read_directly(), len(lines_traced), model.weight.tolist())
        """
    )
    assert torchprobe("run", "--output", "run", path, start_method).stdout == python(path, start_method).stdout
    assert report_json("run")["worker_lines"][0]["source"] == "time.sleep(0.02)"


@pytest.mark.parametrize("collecting", [True, False])
def test_reading_a_stack_keeps_nothing_alive_and_leaves_the_collector_as_it_was(collecting):
    class Held:
        pass

    def inner():
        held = Held()
        return weakref.ref(held), stack_of(threading.get_ident())

    (gc.enable if collecting else gc.disable)()
    try:
        reference, stack = inner()
        assert reference() is None and gc.isenabled() == collecting
    finally:
        gc.enable()
    assert [frame[2] for frame in stack[1:3]] == ["inner", sys._getframe().f_code.co_name] and stack_of(0) == []


def test_stacks_that_never_repeat_are_bounded(monkeypatch):
    monkeypatch.setattr(stack_numbers, "MAX_STACKS", 10)
    numbers = stack_numbers.StackNumbers()
    library = "/site-packages/library.py"
    same_line = [numbers.number([(library, line, "call"), ("train.py", 3, "main")]) for line in range(100)]
    assert len(set(same_line)) == 11
    assert [numbers.number([("train.py", line, "main")]) for line in range(100)][-1] == stack_numbers.UNKNOWN
    assert len(numbers.take_new()["stacks"]) == 20 and numbers.take_new() is None


@pytest.mark.parametrize(
    ("reason", "stored"),
    [
        ("0/2: tensor 'x' size mismatch at index 0. expected 4, actual 5",) * 2,
        ("0/1: config['token'] == 'hunter2'   # if config['token']:  # train.py:3\nUser stack", "config['token'] == …"),
        ("3/0: ___check_obj_id(key, 'hunter2')", "___check_obj_id(key, '…')"),
    ],
)
def test_a_guard_is_stored_without_values(reason, stored):
    assert without_values(reason) == stored.removeprefix("0/2: ")
