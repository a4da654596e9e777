"""A measure of work that does not depend on the machine's speed."""

import gc
import sys


def lines_run(call):
    """How many lines of Python the call runs."""
    count, before = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    gc.disable()  # or the finalizers of other tests' objects would count
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
        gc.enable()
    return count
