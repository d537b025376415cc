"""How much of the package's Python some code runs."""

import collections
import contextlib
import sys
import traceback


def _is_ours(frame):
    return frame.f_globals.get("__name__", "").startswith("ds_moe_npu")


@contextlib.contextmanager
def package_calls():
    """Yields a counter of this thread's calls, by module and function."""
    calls = collections.Counter()

    def note(frame, event, _):
        if event == "call" and _is_ours(frame):
            calls[frame.f_globals["__name__"], frame.f_code.co_name] += 1

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def package_frames():
    """How many of the frames on the stack are the package's."""
    return sum(_is_ours(frame) for frame, _ in traceback.walk_stack(sys._getframe()))
