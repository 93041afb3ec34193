"""Tells the device's own work from the host's, and knows which graph is being captured."""

import linecache
import sys
import threading
from types import FrameType
from typing import Any

import torch


class _State(threading.local):
    is_unseen = False
    capture: Any = None  # the Graph
    is_rehearsing = False  # vLLM is capturing its graphs, or running them once beforehand


STATE = _State()


class Unseen:
    """What runs inside is the device's or kvguard's. It is not captured, and is no wait of the host's."""

    def __enter__(self) -> None:
        self._was_unseen, STATE.is_unseen = STATE.is_unseen, True
        self._guards = (torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch())
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: Any) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)
        STATE.is_unseen = self._was_unseen


def is_capturing() -> bool:
    return STATE.capture is not None


def _calling_frame() -> FrameType:
    """The innermost that is not torch's, Triton's or the virtual GPU's."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_PASSES_ON):
        frame = frame.f_back
    return frame


def caller() -> str:
    """The line that asked for the work."""
    frame = _calling_frame()
    return f"{frame.f_globals.get('__name__')}:{frame.f_lineno}"


def calling_function() -> str:
    frame = _calling_frame()
    return f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}"


def calling_source() -> str:
    frame = _calling_frame()
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()


_PASSES_ON = ("torch.", "triton.", "contextlib", "pytest_kvguard.virtual_gpu", "pytest_kvguard.support")
