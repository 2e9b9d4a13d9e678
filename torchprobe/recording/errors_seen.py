"""Recognises an exception that comes by again as it leaves one step after another."""

import traceback
from time import perf_counter_ns
from types import CodeType


class ErrorsSeen:
    """Keeping the exception would keep its frames' tensors alive. A new one may get its id, but not its path too."""

    def __init__(self) -> None:
        self._id = self._seen_ns = 0
        self._path: list[tuple[CodeType, int]] = []

    def is_new(self, error: BaseException, step_start_ns: int) -> bool:
        """False also for a clean exit. An error in a step that began after the last one was seen is always new."""
        if isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
            return False
        path = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)][::-1]
        is_the_same = id(error) == self._id and step_start_ns <= self._seen_ns and path[: len(self._path)] == self._path
        self._id, self._path, self._seen_ns = id(error), path, perf_counter_ns()
        return not is_the_same
