"""The simulator behaves as CUDA does in the ways that other tests rely on."""

import pytest
from scenarios import run_on_cuda


@pytest.mark.simulator
def test_streams_graphs_and_a_sticky_error():
    run_on_cuda(
        """
        import pytest
        simulator, side, x = ctypes.CDLL(None), torch.cuda.Stream(), torch.ones(8, 8, device="cuda")
        torch.cuda.synchronize()

        def mark(stream=None):
            event = torch.cuda.Event(enable_timing=True)
            event.record(stream)
            return event

        simulator.cudasim_enqueue_us_on(ctypes.c_void_p(side.cuda_stream), 60_000_000)
        assert mark().query() and not mark(side).query()
        follower = torch.cuda.Stream()
        follower.wait_stream(side)
        assert not follower.query() and torch.cuda.current_stream().query()

        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.stream(stream):
            graph.capture_begin()
            assert torch.cuda.is_current_stream_capturing()
            y = (x @ x).relu()
            simulator.cudasim_enqueue_us_on(ctypes.c_void_p(stream.cuda_stream), 50_000)
            graph.capture_end()
        start = mark()
        graph.replay()
        (end := mark()).synchronize()
        assert start.elapsed_time(end) >= 50
        assert any(any(segment["segment_pool_id"]) for segment in torch.cuda.memory_snapshot())

        simulator.cudasim_set_sticky_error(710)
        for call in (mark, end.query, x.neg, torch.cuda.synchronize):
            with pytest.raises(RuntimeError, match="device-side assert"):
                call()
        simulator.cudasim_set_sticky_error(0)

        with torch.cuda.stream(stream), pytest.raises(RuntimeError, match="capturing"):
            torch.cuda.CUDAGraph().capture_begin()
            end.query()
        os._exit(0)  # PyTorch cannot clean up after a capture that never ended
        """
    )
