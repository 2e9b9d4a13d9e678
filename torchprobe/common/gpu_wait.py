"""Waits for the GPU with a deadline, which `torch.cuda.synchronize()` cannot do."""

import time

import torch

_FIRST_PAUSE_SECONDS = 20e-6
_LONGEST_PAUSE_SECONDS = 0.01


def wait_for_gpu(device: int, seconds: float) -> bool:
    """Whether the work that is queued on the device's current and default streams ended within `seconds`.

    Work behind a collective that another rank never joins does not end, and neither would a call that synchronises.
    After False, make no such call. Call this on the training thread. It raises what an earlier kernel has left behind,
    such as a device-side assert. While a CUDA graph is being captured nothing may wait, so it returns False at once.
    """
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            return False
        streams = {torch.cuda.current_stream(), torch.cuda.default_stream()}
        ends = [stream.record_event() for stream in streams]
        deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE_SECONDS
        while not all(end.query() for end in ends):
            if time.monotonic() >= deadline:
                return False
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    return True
