"""`torchprobe trigger`: leaves a request that every rank of a live run picks up."""

import json
import math
import time
from pathlib import Path
from typing import Any

from torchprobe.analysis.run.progress import latest_progress
from torchprobe.analysis.state.verdict import judge_run
from torchprobe.analysis.state.wording import duration
from torchprobe.common.units import printable
from torchprobe.errors import InputError
from torchprobe.rundir.files import FORMAT, TRIGGERS_FOLDER, save_new

# Ranks look once a second. The rest is for a shared file system, and for steps that speed up.
_NOTICE_SECONDS = 4
_SILENT_SECONDS = 600


def trigger(run_directory: Path, kinds: list[str], steps: int, at: int | None) -> str:
    verdict = judge_run(run_directory)
    if verdict["state"] not in (None, "running"):
        raise InputError(_refusal(run_directory, verdict))
    progress = latest_progress(run_directory)
    if progress is None:
        raise InputError(f"{run_directory} has no training steps yet, so there is nothing to trigger.")
    if not verdict["state"] and progress.age_seconds > max(_SILENT_SECONDS, 10 * progress.seconds_per_step):
        silence = duration(progress.age_seconds)
        raise InputError(f"{run_directory} is not live: it has no heartbeat, and its last step was {silence} ago.")
    if "capture" in kinds and not progress.profiler_attached:
        raise InputError("the run has no nsys attached. Use --trace, or start it with --capture triggered.")
    kinds = kinds or ["capture" if progress.profiler_attached else "trace"]
    if at is None:
        # Rows that are older than this mean a pause, such as validation, not steps that we have not seen.
        seconds = min(progress.age_seconds, 2) + _NOTICE_SECONDS
        at = progress.step + 2 + math.ceil(seconds / max(progress.seconds_per_step, 1e-6))
    request = {"format": FORMAT, "made_us": time.time_ns() // 1000, "kinds": kinds, "step": at, "steps": steps}
    save_new(run_directory / TRIGGERS_FOLDER / f"step-{at}.json", lambda path: path.write_text(json.dumps(request)))
    return f"Asked for {' and '.join(kinds)} at step {at}. The run is at step {progress.step}."


def _refusal(run_directory: Path, verdict: dict[str, Any]) -> str:
    how = {"finished": "has finished", "crashed": "has crashed", "killed": "was killed", "hung": "is hung"}
    why = [found["message"] for found in verdict["findings"] if found["kind"] != "stall"][:1]
    return printable(" ".join([f"{run_directory} is not running: it {how[verdict['state']]}.", *why]))
