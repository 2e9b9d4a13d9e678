"""Reads stacks in the layout of `faulthandler`, and tells from a stack what its thread is doing."""

import re

from msgspec import structs

from torchprobe.common.frames import LIBRARY, OWN_FOLDERS, Frame
from torchprobe.rundir.heartbeat import Activity, Place

Stack = list[Frame]
"""Innermost first."""

_THREAD = re.compile(r"^(?:(?:Current t|T)hread (0x[0-9a-f]+).*|Stack) \(most recent call first\):$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line ([0-9]{1,9}) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U(000[0-9a-f]{5}))")

_RENDEZVOUS = ("init_process_group", "new_group", "_store_based_barrier", "_create_c10d_store")
_COLLECTIVE_FILES = ("distributed/distributed_c10d.py", "distributed/_functional_collectives.py")
# DistributedDataParallel calls these collectives from C++.
_DDP_COLLECTIVES = {
    "_verify_param_shape_across_processes": "all_gather",
    "_sync_params_and_buffers": "broadcast",
    "_distributed_broadcast_coalesced": "broadcast",
    "_pre_forward": "broadcast",
}
_COMPILERS = ("_dynamo/convert_frame.py", "_inductor/compile_fx.py", "_inductor/runtime/triton_heuristics.py")
_CHECKPOINTS = re.compile(
    r"_?(save|load)_(checkpoint|pretrained|state|model|file)|from_pretrained|_load_from_checkpoint"
)
_LOCK_FILES = ("/threading.py", "/queue.py", "/multiprocessing/synchronize.py", "/concurrent/futures/_base.py")
_LOADER_WAITS = ("_try_get_data", "_get_data")
# A module that a loader or a backward pass calls is part of that, so the first of these that is on the stack counts.
_PHASE_FRAMES = (
    ("data", "utils/data/dataloader.py", "__next__"),
    ("backward", "autograd/", "backward"),
    ("forward", "nn/modules/module.py", "_call_impl"),
    ("optimizer", "optim/optimizer.py", "wrapper"),
)


def parse_stacks(text: str) -> list[tuple[int | None, Stack]]:
    """Each thread's id and stack, in the text's order. A dump of one thread gives no id."""
    _, *parts = _THREAD.split(text)
    return [
        (int(thread, 16) if thread else None, [_frame(*found) for found in _FRAME.findall(body)])
        for thread, body in zip(parts[::2], parts[1::2], strict=True)
    ]


def _frame(file: str, line: str, function: str) -> Frame:
    def unescape(text: str) -> str:
        spelt_out = _ESCAPE.sub(lambda match: chr(int(match[match.lastindex or 0], 16)), text)
        return spelt_out.encode(errors="replace").decode()

    return Frame(unescape(file), int(line), unescape(function))


def is_ours(frame: Frame) -> bool:
    return frame.file.startswith(tuple(OWN_FOLDERS))


def telling_frame(stack: Stack) -> Frame | None:
    """The innermost frame that is the user's own, or else a library's, or else any."""
    theirs = [frame for frame in stack if not is_ours(frame) and frame.file != "<string>"]
    users = (frame for frame in theirs if frame.is_users)
    return next(users, None) or next(
        (frame for frame in theirs if frame.owner == LIBRARY), theirs[0] if theirs else None
    )


def with_stack(place: Place, stack: Stack) -> Place:
    """`place`, with what the stack shows."""
    activity, name = _activity([frame for frame in stack if not is_ours(frame)])
    return structs.replace(place, frame=telling_frame(stack), activity=activity, name=name)


def phase_of(stack: Stack) -> str | None:
    for phase, file, function in _PHASE_FRAMES:
        if any(frame.function == function and frame.within(file) for frame in stack):
            return phase
    return None


def with_later_stack(place: Place, stack: Stack) -> Place:
    """For a stack that was written after `place` had been noted. The job may have taken more steps in between."""
    later = with_stack(place, stack)
    if (later.frame, later.activity) == (place.frame, place.activity) and phase_of(stack) == place.phase:
        return later
    phase = phase_of(stack)
    return structs.replace(later, phase=phase, in_step=place.in_step or bool(phase), or_later=True)


def _activity(stack: Stack) -> tuple[Activity | None, str | None]:
    below_user = stack[: next((depth for depth, frame in enumerate(stack) if frame.is_users), len(stack))]
    calls = [frame.function for frame in below_user if frame.within(*_COLLECTIVE_FILES)]
    if any(call in _RENDEZVOUS for call in calls):
        return "rendezvous", calls[-1]
    if calls and below_user[0].within(*_COLLECTIVE_FILES) and not calls[-1].startswith(("get_", "is_", "_", "<")):
        return "collective", calls[-1]
    if (
        below_user
        and below_user[0].within("distributed/", "nn/parallel/")
        and below_user[0].function in _DDP_COLLECTIVES
    ):
        return "collective", _DDP_COLLECTIVES[below_user[0].function]
    if any(frame.within(*_COMPILERS) for frame in stack):
        return "compile", None
    if any(map(_is_checkpoint, stack)):
        return "checkpoint", None
    if any(frame.function in _LOADER_WAITS and frame.within("utils/data/") for frame in below_user):
        return "loader", None
    if below_user and below_user[0].within("autograd/") and "backward" in below_user[0].function:
        return "backward", None
    if below_user and below_user[0].posix_path.endswith(_LOCK_FILES):
        return "lock", None
    return None, None


def _is_checkpoint(frame: Frame) -> bool:
    if frame.within("serialization.py"):
        return frame.function == "save"  # datasets call `load` for their samples
    return frame.within("distributed/checkpoint/") or (
        frame.owner == LIBRARY and bool(_CHECKPOINTS.fullmatch(frame.function))
    )
