"""Takes the time of each compilation, and the guard that caused it, from the records that torch.compile keeps."""

import re
import threading
from collections.abc import Sequence
from typing import Any

from torchprobe.events import NEVER, Event, Listener, Run, Step
from torchprobe.lines.private_torch import compilation_records

MAX_ROWS = 2000
_MAX_GUARD_LENGTH = 200
_HIT_LIMIT = re.compile(r"(recompile|cache_size)[ _]limit")
_COMPARED_VALUE = re.compile(r"( (?:==|!=|<=|>=|in) ).*")
_QUOTED = re.compile(r"""(\[|tensor )?('[^']*'|"[^"]*")""")


class Compilations(Listener):
    def on_start(self, run: Run) -> None:
        self._run, self._table = run, run.table("compiles")
        self._lock = threading.RLock()  # a signal handler may close the Probe at any point
        self._seen = compilation_records()
        self._unwritten: list[dict[str, Any]] = []
        self._rows_left = MAX_ROWS

    def next_step(self, stage: str, number: int) -> int:
        return NEVER

    def on_steps(self, steps: Sequence[Step]) -> None:
        self._catch_up()

    def on_tick(self) -> None:
        self._catch_up()  # torch keeps only its latest records, and one step may compile many functions

    def on_close(self) -> None:
        self._catch_up()

    def _catch_up(self) -> None:
        with self._lock:
            records, seen = compilation_records(), set(map(id, self._seen))
            self._seen = records
            for record in records:
                if id(record) not in seen and record.start_time_us and record.end_time_us:
                    self._note(record)
            while self._unwritten and self._run.claimed:
                self._table.append(self._unwritten.pop(0))

    def _note(self, record: Any) -> None:
        start_ns, end_ns = (us * 1000 - self._run.epoch_offset_ns for us in (record.start_time_us, record.end_time_us))
        self._run.note_pause(Event.COMPILE, start_ns, end_ns)
        if self._rows_left and (code := re.search(r"(\d+)/\d+", str(record.compile_id))):
            self._rows_left -= 1
            row = {"start_us": record.start_time_us, "duration_ns": end_ns - start_ns, "code": int(code[1])}
            if record.co_filename:
                row["frame"] = record.co_filename, record.co_firstlineno or 0, record.co_name or ""
            if record.recompile_reason:
                row["guard"] = without_values(record.recompile_reason)
            if _HIT_LIMIT.search(record.fail_reason or ""):
                row["hit_limit"] = True
            self._unwritten.append(row)


def without_values(reason: str) -> str:
    """A failed guard as torch words it, less its source line and the values of the job's variables. Sizes stay."""
    guard = re.sub(r"^\S*\d+/\d+\S*: ", "", reason).partition("\n")[0].partition("  #")[0].strip()
    guard = _COMPARED_VALUE.sub(r"\1…", guard)
    return _QUOTED.sub(lambda quoted: quoted[0] if quoted[1] else "'…'", guard)[:_MAX_GUARD_LENGTH]
