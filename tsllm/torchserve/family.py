"""Finds and ends the processes that TorchServe has started. Some outlive their parents, such as torchrun's ranks."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Callable, Iterable

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> None:
    """A descendant whose parent has died then becomes this process's child, to end and to reap."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    """For Popen's `preexec_fn`. The parent here is the thread that starts the process."""
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def reap_orphans(own_child: int) -> None:
    """Children in this process's own session, and `own_child`, are left to the code that started them."""
    with contextlib.suppress(OSError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid == own_child or os.getsid(ended.si_pid) == os.getsid(0):
                return
            os.waitpid(ended.si_pid, 0)


def descendants(belongs: Callable[[psutil.Process], bool]) -> set[psutil.Process]:
    """This process's descendants that pass the test, and all of theirs."""
    found: set[psutil.Process] = set()
    for process in psutil.Process().children(recursive=True):  # parents come before their children
        with contextlib.suppress(OSError, psutil.Error):
            if any(process.ppid() == member.pid for member in found) or belongs(process):
                found.add(process)
    return found


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def any_remains(processes: Iterable[psutil.Process]) -> bool:
    """Whether one of them still holds memory. Those that are our children and have ended are reaped."""
    return any([_remains(process) for process in processes])  # noqa: C419


def _remains(process: psutil.Process) -> bool:
    try:
        if not process.is_running():
            return False
        return os.waitpid(process.pid, os.WNOHANG)[0] == 0
    except ChildProcessError:
        with contextlib.suppress(psutil.Error):  # a zombie's other threads may still be ending
            return bool(process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
        return False
