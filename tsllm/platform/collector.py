"""Tunes Python's garbage collector for a worker."""

import atexit
import gc


def calm_the_collector() -> None:
    """For a process that serves one model for life, once that is loaded.

    Python's collector would otherwise run within every step of many streams, and now and then walk all of torch and
    transformers while they wait.
    """
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # Triton reports what is not freed at exit
    gc.set_threshold(20_000)
