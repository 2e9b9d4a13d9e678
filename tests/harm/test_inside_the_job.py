"""What runs inside the job cannot be told from plain `python`: signals, the user's code, patches, threads and disks."""

import shutil
import subprocess
from pathlib import Path

import pytest
from differential import assert_same_as_python, each_way
from loops import HUGGING_FACE, LIGHTNING_TASK, MODEL
from support import lacking, python, rows, script, warnings_in

LEARNER = """
model = make_model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def update(batch=torch.ones(2, 4)):
    model(batch.to(device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def same(source, **options):
    return assert_same_as_python(script(MODEL, LEARNER, source), **options)


@each_way
def test_no_interrupt_is_lost_in_a_collection_a_finalizer_or_a_guard(flags):
    source = """
        import gc, random, signal, torchprobe as tp
        class Preempted(Exception): pass
        def handler(*_): raise Preempted
        signal.signal(signal.SIGALRM, handler)
        for _ in range(4): update()
        gc.freeze(), gc.set_threshold(5)
        probe, lost = tp.Probe(stats="always"), 0
        next(iter(probe.steps(range(1))))
        for trial in range(150):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.01))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    for _ in probe.steps(range(9)):
                        with tp.span("forward"): [[] for _ in range(30)]
                        break
                time.sleep(0.001)
                lost += 1
            except Preempted: pass
        print("lost", lost)
        gc.unfreeze()  # or Triton's bindings report a leak at exit
    """
    assert same(source, flags=flags).stdout == "lost 0\n"


@pytest.mark.parametrize("handler", ["raise Preempted", "signal.signal(number, signal.SIG_DFL); raise TimeoutError"])
def test_a_handlers_exception_comes_through_a_listener_and_a_trace(handler):
    source = f"""
        import signal, torchprobe as tp
        class Preempted(Exception): pass
        def handler(number, frame): {handler}
        class Unlucky(tp.Listener):
            def on_step_end(self, step): step.number == 2 and signal.raise_signal(signal.SIGUSR1)
        export = torch.profiler.profile.export_chrome_trace
        torch.profiler.profile.export_chrome_trace = lambda *args: (signal.raise_signal(signal.SIGUSR1), export(*args))
        for options in (dict(listeners=[Unlucky()]), dict(trace="2")):
            signal.signal(signal.SIGUSR1, handler)
            try:
                with tp.Probe(**options) as probe:
                    for step in probe.steps(range(9)): pass
            except (Preempted, TimeoutError): print("stopped after", step)
    """
    done = python(script(MODEL, source))
    assert done.stdout == "stopped after 2\n" * 2 and not warnings_in(done.stderr)


def test_the_jobs_handlers_mask_and_threads_are_its_own():
    same("""
        import signal, threading, torchprobe as tp
        signal.signal(signal.SIGURG, lambda *_: print("urgent"))
        with tp.Probe(listeners=[tp.Listener()]) as probe:
            for _ in probe.steps(range(2)): update(), signal.raise_signal(signal.SIGURG)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
            print([thread.name for thread in threading.enumerate()], signal.pthread_sigmask(signal.SIG_BLOCK, []))
    """)


@pytest.mark.parametrize("marked", [False, True])
def test_none_of_the_users_code_is_called_that_the_job_would_not_call(marked):
    source = f"""
        import collections
        calls = collections.Counter()
        class Sampler:
            def __iter__(self): calls["iter"] += 1; return iter([[0, 1], [2, 3], [4]])
            def __len__(self): calls["len"] += 1; return 3
        class Samples:
            def __len__(self): calls["dataset len"] += 1; return 5
            def __getitem__(self, index): return torch.ones(4)
        class Watched(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                calls[function.__name__] += 1
                return super().__torch_function__(function, types, args, kwargs)
        class Batch(dict):
            def __getitem__(self, key): calls["item"] += 1; return super().__getitem__(key)
            def values(self): calls["values"] += 1; return super().values()
        class Net(nn.Sequential):
            def parameters(self, *args): calls["parameters"] += 1; return super().parameters(*args)
        model = Net(nn.Linear(4, 1)).to(device)
        collate = lambda rows: Batch(x=torch.stack(rows).as_subclass(Watched))
        loaders = [DataLoader(Samples(), batch_sampler=Sampler(), collate_fn=collate), DataLoader(Samples(), 2, collate_fn=collate)]
        if {marked}:
            loaders = list(map(__import__("torchprobe").Probe().steps, loaders))
        for loader in loaders * 2:
            for batch in loader: update(batch["x"])
        print(sorted(calls.items()))
    """  # noqa: E501
    same(source if marked else source.replace("torchprobe", "unused"))
    assert [row["samples"] for row in rows("run")] == [2, 2, 1] * 4


def test_a_tuple_that_another_thread_is_building_is_left_alone():
    same("""
        import threading
        building, go_on = threading.Event(), threading.Event()
        def parts():
            yield 1
            building.set(), go_on.wait()
            yield 2
        thread = threading.Thread(target=lambda: print(tuple(parts())))
        thread.start(), building.wait()
        import gc
        gc.get_objects = lambda *_: print("the whole heap was listed")
        for _ in range(3): update()
        go_on.set(), thread.join()
    """)


def test_a_wrapped_loader_and_dataset_show_all_that_they_have():
    source = """
        import copy, torchprobe as tp
        class Samples(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index): return index
            def state_dict(self): return "state"
        with tp.Probe(ranges=True) as probe:
            loader = probe.steps(DataLoader(Samples(), 2))
            loader.note = "mine"
            print(loader.batch_size, len(loader.dataset), loader.note, len(loader), "sampler" in dir(loader))
            seen = iter(DataLoader(Samples()))._dataset_fetcher.dataset
            print(seen.state_dict(), len(seen), isinstance(seen, Samples), hasattr(seen, "__getitems__"))
            print(list(copy.copy(loader)), bool(probe.steps(iter([]))))
    """
    same(source)


def test_patched_functions_pickle_script_and_introspect_as_the_originals():
    same("""
        import inspect, pickle, warnings
        from torch import save
        from torch.autograd import backward
        warnings.simplefilter("ignore")
        update()
        for function in (save, backward, torch.save, torch.autograd.grad, torch.amp.GradScaler.step):
            print(pickle.loads(pickle.dumps(function)) is function, inspect.signature(function), function.__module__)
        print(inspect.signature(nn.Module.__call__), pickle.loads(pickle.dumps(model.__call__)).__name__)
        if hasattr(torch.jit, "script"):
            @torch.jit.script
            def grads(x: torch.Tensor):
                torch.autograd.backward([x.sum()])
                return x
            print(grads(torch.ones(2, requires_grad=True)).grad)
    """)


@pytest.mark.parametrize("layers", [False, True])
def test_a_profiler_that_records_stacks_still_sees_modules(layers):
    source = f"""
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Kineto logs the time there
        from torchprobe.adapters.plain import instrument
        instrument(model, modules={layers})
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], with_stack=True) as mine:
            for (batch,) in make_loader(3): update(batch)
        print(sum(event.name == "aten::linear" for event in mine.events()))
    """
    assert same(source).stdout == "6\n"


def test_hook_tables_may_be_in_use_when_marking_takes_over():
    same("""
        import torchprobe as tp
        from torch.optim.optimizer import register_optimizer_step_pre_hook
        from torchprobe.adapters.plain import instrument
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
        def closure():
            optimizer.zero_grad(); loss = model(torch.ones(4, device=device)).square().sum(); loss.backward()
            return loss
        handles = [instrument(model, optimizer)]
        register_optimizer_step_pre_hook(lambda *_: handles.pop().remove() or handles.append(instrument(model, optimizer)))
        register_optimizer_step_pre_hook(lambda *_: None)
        for _ in range(3):
            with tp.step(): print(optimizer.step(closure).item())
    """)  # noqa: E501


def test_a_trainers_callbacks_are_the_users():
    pytest.importorskip("lightning"), pytest.importorskip("transformers")
    source = """
        import logging, warnings
        warnings.simplefilter("ignore"), logging.disable(logging.WARNING)
        transformers.logging.disable_progress_bar()
        class Mine(L.Callback):
            def on_train_end(self, trainer, task): print([type(one).__name__ for one in trainer.callbacks])
        L.Trainer(max_epochs=1, callbacks=[Mine()], **QUIET).fit(Task(), make_loader(2))
        class Theirs(transformers.TrainerCallback):
            def on_log(self, args, state, control, logs, **_): logs.clear()
            def on_train_end(self, *args, **_):
                print([type(one).__name__ for one in trainers[0].callback_handler.callbacks])
        trainers, begin = [], transformers.Trainer.train
        transformers.Trainer.train = lambda self, *args: trainers.append(self) or begin(self, *args)
        train([Theirs()], 2)
        __import__("shutil").rmtree("out")
    """
    assert_same_as_python(script(MODEL, LIGHTNING_TASK, HUGGING_FACE, source))
    assert [row["step"] for row in rows("run") if row["stage"] == "train"] == [0, 1, 0, 1]


def test_training_threads_may_race_on_anything():
    source = """
        import threading, torchprobe as tp
        from torchprobe.adapters.plain import instrument
        sys.setswitchinterval(1e-5)
        def work(name):
            for trial in range(25):
                model = nn.Linear(2, 1); optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
                with instrument(model, optimizer, modules=True):
                    for _ in range(10):
                        with tp.step(), tp.span("mine"): model(torch.ones(2)).sum().backward(); optimizer.step()
                    if trial % 5 == 4:
                        with tp.Probe(output=f"{name}-{trial}") as probe:
                            for _ in probe.steps(range(20)):
                                with tp.span("forward"): model(torch.ones(2)).sum().backward()
            finished.append(name)
        finished, threads = [], [threading.Thread(target=work, args=[name]) for name in "abc"]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print(sorted(finished))
    """
    done = python(script(MODEL, source), timeout=200)
    assert done.stdout == "['a', 'b', 'c']\n" and "Traceback" not in done.stderr and "failed" not in done.stderr


def test_a_forked_child_runs_none_of_the_parents_listeners():
    source = """
        import torchprobe as tp
        parent = os.getpid()
        class Mine(tp.Listener):
            def on_step_end(self, *_): os.getpid() == parent or print("the child heard", flush=True)
            on_step_start = on_phase = on_span_end = on_close = on_step_end
        with tp.Probe(output="run", listeners=[Mine()]) as probe:
            for step in probe.steps(range(4)):
                with tp.span("forward"), tp.span("mine"):
                    if step == 1 and os.fork(): os.wait()
    """
    assert python(script(MODEL, source)).stdout == "" and [row["step"] for row in rows("run")] == [0, 1, 2, 3]


STALLING_DISK = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <unistd.h>
static void hold(const char *path) { while (strstr(path, "far-away") && access("stalled", F_OK) == 0) sleep(1); }
#define HOLDING(name, parameters, arguments) \
  int name parameters { hold(path); return ((int (*) parameters)dlsym(RTLD_NEXT, #name)) arguments; }
HOLDING(mkdir, (const char *path, unsigned mode), (path, mode))
HOLDING(stat64, (const char *path, void *status), (path, status))
HOLDING(open64, (const char *path, int flags, unsigned mode), (path, flags, mode))
"""


@pytest.mark.parametrize("stalls_at", [0, 10])
def test_a_stalled_disk_holds_up_neither_training_nor_the_exit(stalls_at):
    if not shutil.which("gcc"):
        lacking("gcc")
    subprocess.run(
        ["gcc", "-w", "-shared", "-fPIC", "-xc", "-o", "stall.so", "-"], input=STALLING_DISK.encode(), check=True
    )
    source = f"""
        import torchprobe.recording.run, torchprobe.rundir.writer
        torchprobe.recording.run.TICK_SECONDS, torchprobe.rundir.writer.PATIENCE_SECONDS = 0.05, 1
        for step in range(30):
            if step == {stalls_at}: open("stalled", "w").close()
            update(), time.sleep(0.01)
        print("trained")
        sys.exit(7)
    """
    arguments = "-m", "torchprobe", "run", "--output=far-away", "--trace=15", script(MODEL, LEARNER, source)
    done = python(*arguments, env={"LD_PRELOAD": Path("stall.so").absolute()}, code=7, timeout=120)
    [warning] = warnings_in(done.stderr)
    assert done.stdout == "trained\n" and "does not answer" in warning
