"""Several ranks for a test's script. They are forked after its imports, which take most of a rank's time."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import torch.distributed as dist

_TESTS = Path(__file__).parents[1]


def run_ranks(script, *arguments, cwd=None, **variables):
    """Run a script that calls `fork_ranks`. The last line that it prints has the ranks' exit statuses."""
    environment = os.environ | {"PYTHONPATH": f"{_TESTS.parent}{os.pathsep}{_TESTS}", "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", script, *arguments]
    with subprocess.Popen(command, cwd=cwd, env=environment | variables, start_new_session=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=400)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def fork_ranks(size):
    """Returns its number in each rank. The first process does what torchrun would: it keeps their store, and waits."""
    listener, children = socket.create_server(("127.0.0.1", 0)), []
    host, port = listener.getsockname()
    os.environ.update(
        WORLD_SIZE=str(size), MASTER_ADDR=host, MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True"
    )
    for rank in range(size):
        if not (child := os.fork()):
            listener.close()
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            return rank
        children.append(child)
    _store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    print([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children], flush=True)
    os._exit(0)
