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
