"""Watching memory leaves the job as it would be without us."""

import pytest
from scenarios import run_on_cuda

pytestmark = pytest.mark.cuda


def test_the_history_is_switched_while_other_threads_allocate():
    run_on_cuda("""
        import time
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # the crash needs a thread to be pre-empted
        host, done, calls = torch.ones(16), threading.Event(), []
        set_history = torch._C._cuda_record_memory_history
        torch._C._cuda_record_memory_history = lambda *args: (calls.append(args[:2]), set_history(*args))[1]

        def prefetch():
            while not done.is_set():
                host.to("cuda", non_blocking=True)

        take(1)
        threads = [threading.Thread(target=prefetch) for _ in range(2)]
        for thread in threads:
            thread.start()
        try:
            end = time.process_time() + 2
            while time.process_time() < end:
                with tp.watch_oom("out"):
                    take(1)
        finally:
            done.set()
        for thread in threads:
            thread.join()
        with tp.watch_oom("afterwards"):
            pass

        assert not recording()
        stopped_from = {before for before, after in zip(calls, calls[1:]) if after[0] is None}
        assert stopped_from == {("state", None)}, stopped_from
    """)


def test_two_training_threads_and_the_users_own_history_race():
    done = run_on_cuda("""
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        untouched = dict(vars(torch.cuda.memory))

        def train(folder):
            for step in range(150):
                with caught, tp.watch_oom(folder), tp.step():
                    too_much() if step % 10 == 0 else take(1)

        def record():
            for _ in range(20):
                torch.cuda.memory._record_memory_history("state", None)

        with tp.Probe(output="run", stats="never"), ThreadPoolExecutor() as pool:
            for job in [pool.submit(train, "a"), pool.submit(train, "a"), pool.submit(train, "b"), pool.submit(record)]:
                job.result()
        assert recording() and vars(torch.cuda.memory) == untouched
    """)

    assert "Training goes on" not in done.stderr


def test_the_walk_runs_none_of_the_jobs_code_and_keeps_nothing_alive():
    done = run_on_cuda("""
        import time, weakref
        from torch import nn
        from torchprobe.analysis.snapshot import analyse_snapshot
        calls, watching = [], False

        def noting(name, original):
            def method(*args, **kwargs):
                calls.extend([name] * watching)
                return original(*args, **kwargs)
            return method

        def nosy(base):
            names = ("__getattribute__", "__len__", "__iter__", "__repr__", "__eq__", "__getitem__", "items", "values")
            members = {name: noting(name, getattr(base, name)) for name in names if hasattr(base, name)}
            meta = type("Meta", (type(base),), {name: noting(name, getattr(type, name)) for name in names[:1]})
            return meta("Nosy", (base,), {**members, "__hash__": noting("hash", object.__hash__)})

        class Subclass(torch.Tensor):
            __torch_function__ = classmethod(noting("function", torch.Tensor.__torch_function__.__func__))

        class Lazy:
            __dict__ = __class__ = property(noting("property", lambda self: {}))

        cap()
        layer, secret = nosy(nn.Linear)(8, 8).cuda(), "".join(["hunter", "2"])
        things = [nosy(list)([take(1)]), nosy(dict)(a=take(1)), nosy(object)(), Lazy(), take(1).as_subclass(Subclass)]
        by_user = {secret: take(300)}
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, noting("unpack", lambda tensor: tensor)):
            loss = layer(torch.empty(8, device="cuda")).sum()
        haystack = [[[at] for at in range(1000)] for _ in range(1000)]

        def attempt():
            global watching
            batch, mine = take(64), take(1)
            alive, watching, began = weakref.ref(batch), True, time.process_time()
            with caught:
                too_much()
            watching = False
            assert time.process_time() - began < 3
            del batch
            assert alive() is None and mine.is_cuda

        gc.disable()
        with tp.watch_oom("out"):
            attempt()
        assert not calls, set(calls)
        (path,) = pathlib.Path("out").glob("*.pickle")
        assert secret.encode() not in path.read_bytes()
        assert analyse_snapshot(path)["devices"][0]["references"][0]["name"] == "by_user"
    """)

    assert "Training goes on" not in done.stderr


def test_an_inspected_step_is_as_without_us():
    done = run_on_cuda("""
        from torch import nn
        from torch._dynamo.testing import CompileCounter

        def train(steps):
            torch._dynamo.reset()
            gc.collect()
            model, counter, seen = nn.Sequential(nn.Linear(64, 64), nn.GELU()).cuda(), CompileCounter(), []
            model[0].weight.register_hook(lambda gradient: seen.append("hook"))
            optimizer = torch.optim.SGD(model.parameters())

            @torch.compile(backend=counter)
            def step(batch):
                model(batch).sum().backward()

            before = torch.cuda.memory_allocated()
            for _ in steps(range(6)):
                step(torch.empty(8, 64, device="cuda"))
                torch.autograd.grad(model(torch.empty(8, 64, device="cuda")).sum(), model[0].bias)
                optimizer.step()
                optimizer.zero_grad()
                # In KiB, since the autograd thread may drop the first gradient, a single number, a moment late.
                seen.append((torch.cuda.memory_allocated() - before) // 1024)
            return seen, counter.frame_count

        gc.disable()
        train(iter)
        untouched, plain = dict(vars(torch.autograd)), train(iter)
        with tp.Probe(output="run", inspect="2:4", stats="never") as probe:
            assert (probed := train(probe.steps)) == plain, (probed, plain)
        assert vars(torch.autograd) == untouched and list(pathlib.Path("run/rank0").glob("memory.*"))
    """)

    assert "Training goes on" not in done.stderr


def test_a_stalled_disk_holds_up_neither_snapshots_nor_errors():
    done = run_on_cuda("""
        training, stalled, write = threading.get_ident(), threading.Event(), pathlib.Path.write_bytes

        def write_slowly(path, data):
            assert threading.get_ident() != training
            stalled.wait()
            return write(path, data)

        pathlib.Path.write_bytes = write_slowly
        with tp.Probe(output="run", snapshot="every 2", stats="never") as probe:
            for step in probe.steps(range(6)):
                with caught:
                    too_much() if step == 3 else take(1)
            assert not names("run")
            stalled.set()
        assert {"oom-train-3.pickle", "snapshot-train-4.pickle"} <= set(names("run"))
    """)

    assert "Training goes on" not in done.stderr
