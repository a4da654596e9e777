import contextlib
import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.gateway import ENDLESS, KEY, serving
from support.models import ROOT
from support.torchserve import tsllm_command, wait_for

ADMIN_KEY = "admin-s3cret"
BRIEF = {"prompt": "Hi", "max_tokens": 2}


@pytest.fixture(scope="module")
def pair(archive, tmp_path_factory):
    """Two replicas, in a gateway with few descriptors."""
    program = "sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", sys.executable, "-m", "tsllm", "serve"
    options = "--replicas", "2", "--log-format", "json", "--admin-key", ADMIN_KEY
    with serving(tmp_path_factory.mktemp("pair"), archive, *options, program=program, TSLLM_API_KEY=KEY) as gateway:
        yield gateway
    assert all(json.loads(line)["time"] for line in gateway.log.splitlines())


@pytest.fixture(scope="module")
def single(archive, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("single"), archive, "--grace-period", "6") as gateway:
        yield gateway


def wait_for_both(gateway):
    """/ready answers as soon as one replica does."""

    def statuses():
        (model,) = gateway.http.get("/models/My_Model.v2", headers={"Authorization": f"Bearer {ADMIN_KEY}"}).json()
        return [worker["status"] for worker in model["workers"]]

    # Each call is a line in the log, whose size a test bounds.
    wait_for(lambda: statuses() == ["READY", "READY"], interval=1)


def test_replicas_outlive_a_killed_worker_and_a_killed_jvm(pair):
    gateway = pair
    assert gateway.http.post("/v1/completions", json=BRIEF).json()["model"] == "My_Model.v2"
    with ThreadPoolExecutor() as pool:
        replies = [
            pool.submit(gateway.http.post, "/v1/completions", json=ENDLESS | {"stream": s}) for s in (True, False)
        ]
        wait_for(
            lambda: [gateway.metric("num_requests_running", replica=f"r{i}-My_Model.v2") for i in (0, 1)] == [1, 1]
        )
        jvm, *workers = gateway.family()
        assert (jvm.name(), jvm.ppid(), len(workers)) == ("java", gateway.process.pid, 2)
        jvm.kill()
        streamed, whole = (reply.result(10) for reply in replies)
    assert whole.status_code == 502
    assert streamed.text.endswith('"code":"worker_lost"}}\n\ndata: [DONE]\n\n')
    wait_for(lambda: gateway.status("/ready") == 503, 5)
    assert (gateway.status("/health"), gateway.http.post("/v1/completions", json=BRIEF).status_code) == (200, 503)
    wait_for_both(gateway)
    assert not any(worker.is_running() for worker in workers)

    stops = gateway.log.count("has stopped")
    gateway.family()[1].kill()
    wait_for(lambda: gateway.log.count("has stopped") > stops, 5)
    assert {gateway.http.post("/v1/completions", json=BRIEF).status_code for _ in range(5)} == {200}
    wait_for_both(gateway)


def test_frozen_processes_are_replaced_with_few_descriptors_and_many_idle_clients(pair):
    gateway, head = pair, f"Host: localhost\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 9"
    unfinished = f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{{".encode()
    with contextlib.ExitStack() as stack:
        for number in range(300):
            stack.enter_context(socket.create_connection(("127.0.0.1", gateway.port))).send(unfinished * (number % 2))
        assert gateway.http.post("/v1/completions", json=BRIEF).status_code == 200

        jvm, *workers = gateway.family()
        (frozen,) = (worker for worker in workers if worker.cwd().endswith("r0-My_Model.v2"))
        frozen.suspend()
        assert gateway.http.post("/v1/completions", json=BRIEF).status_code in (200, 502)  # and does not wait for ever
        assert gateway.http.post("/v1/completions", json=BRIEF).status_code == 200
        wait_for(lambda: not frozen.is_running() and len(gateway.family()) == 3)
        assert gateway.family()[0] == jvm

        jvm.suspend()
        wait_for(lambda: gateway.status("/ready") == 503)
        wait_for(lambda: gateway.status("/ready") == 200)
        assert gateway.http.post("/v1/completions", json=BRIEF).status_code == 200
    assert "My_Model.v2 does not answer" in gateway.log and "TorchServe does not answer" in gateway.log
    assert len(gateway.log) < 100_000


def test_a_worker_that_dies_with_a_reply_on_its_way_leaves_nothing_behind(single):
    """With the JVM paused, the reply and the death reach it together, which TorchServe by itself mishandles."""
    gateway = single
    with ThreadPoolExecutor() as pool:
        for round_ in range(1, 4):
            replies = [
                pool.submit(gateway.http.post, "/v1/completions", json=ENDLESS | {"stream": s}) for s in (True, False)
            ]
            wait_for(lambda: gateway.metric("num_requests_running") == 2)
            jvm, worker = gateway.family()
            jvm.suspend()
            time.sleep(0.2)
            worker.kill()
            jvm.resume()
            assert all("worker failed" in reply.result(10).text for reply in replies)
            wait_for(
                lambda round_=round_: gateway.log.count("has stopped") == round_ and gateway.status("/ready") == 200
            )
            assert {gateway.http.post("/v1/completions", json=BRIEF).status_code for _ in range(5)} == {200}
        assert gateway.family()[0] == jvm


def test_sigterm_lets_requests_finish_within_the_grace_period(single):
    """The last test of this gateway."""
    gateway = single
    with ThreadPoolExecutor() as pool:
        assert (
            gateway.http.post("/v1/completions", json=BRIEF, headers={"Origin": "http://127.0.0.1:1"}).status_code
            == 403
        )
        family = gateway.family()
        family[1].suspend()  # so that the requests are sure to be running
        short, endless = (
            pool.submit(gateway.http.post, "/v1/completions", json=body)
            for body in (BRIEF, ENDLESS | {"stream": True, "n": 8})
        )
        wait_for(lambda: len([c for c in psutil.Process(gateway.process.pid).connections() if c.raddr]) == 4)
        gateway.process.send_signal(signal.SIGTERM)
        wait_for(lambda: gateway.status("/ready") == 503)
        assert gateway.http.post("/v1/completions", json=BRIEF).status_code == 503
        family[1].resume()
        assert short.result().json()["usage"]["completion_tokens"] > 0
        assert "The server is stopping" in endless.result().text
        assert gateway.process.wait(30) == 0
        assert not any(process.is_running() for process in family)


def test_a_signal_during_the_load(archive, tmp_path):
    with serving(tmp_path, archive, wait=False) as gateway:
        wait_for(lambda: gateway.status("/health") == 200 and len(gateway.family()) == 2)
        assert gateway.status("/ready") == 503


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--host", "0.0.0.0"], "--allow-no-key"),
        (["--api-key", "two words"], "printable ASCII"),
        (["--api-key-file", "none"], "Cannot read"),
    ],
)
def test_unsafe_starts_are_refused(archive, options, message):
    result = tsllm_command("serve", archive, *options)
    assert (result.returncode, message in result.stderr) == (1, True)


def test_a_short_soak():
    command = [sys.executable, ROOT / "benchmarks/soak.py", "--requests", "1500", "--kills", "1", "--freezes", "0"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(outcome in result.stdout for outcome in ("'right'", "'refused'", "'hung up'", "ended process"))
    assert "'(preemptions)': 0" not in result.stdout
