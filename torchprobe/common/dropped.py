"""Calls a function once an object is gone, without running Python inside a finalizer.

A signal handler that runs inside a finalizer loses its exception, and with it a Ctrl-C or a scheduler's SIGTERM. So the
weak reference's callback is a C function. It asks the interpreter to call us at its next safe point, which is where it
runs signal handlers too, and where their exceptions reach the job.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable
from functools import partial

from torchprobe.common.torch_private import never_compiled
from torchprobe.log import harmless

_watched: dict[object, tuple[weakref.ref[object], Callable[[], object]]] = {}


class _CallsForTheDropped:
    """The interpreter calls `PyObject_IsTrue` with this, since a pending call has to be a C function."""

    @never_compiled
    def __bool__(self) -> bool:
        for key, (reference, callback) in tuple(_watched.items()):
            if reference() is None and _watched.pop(key, None) is not None:
                with harmless("tidying up"):
                    callback()
        return False


_CALLS = _CallsForTheDropped()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_CALLS))  # a call may still be pending while modules are torn down
_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)
_ON_MAIN_THREAD = partial(_add_pending_call, ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p), _CALLS)


def when_dropped(target: object, callback: Callable[[], object]) -> Callable[[], object]:
    """Call `callback` soon after `target` is gone. Returns a function that cancels this."""
    # Pending calls and signal handlers run on the main thread only. On any other, a plain callback is safe.
    on_main = threading.get_ident() == threading.main_thread().ident
    key = object()
    _watched[key] = weakref.ref(target, _ON_MAIN_THREAD if on_main else lambda _: bool(_CALLS)), callback
    return partial(_watched.pop, key, None)
