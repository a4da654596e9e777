"""Two real servers behind the real vllm-router, started with the commands of docs/scaling.md."""

import contextlib
import json
import re
import shlex
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from support.gateway import ENDLESS, KEY, serving
from support.models import ROOT
from support.torchserve import free_port, wait_for

ROUTER = Path(sys.executable).with_name("vllm-router")
pytestmark = pytest.mark.skipif(not ROUTER.exists(), reason="needs vllm-router")

MESSAGES = [{"role": "user", "content": "Hi"}]
CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
# By route: a request, and what a stream that is whole ends with.
APIS = {
    CHAT: ({"messages": MESSAGES, "max_tokens": 4}, "data: [DONE]"),
    RESPONSES: ({"input": "Hi", "max_output_tokens": 4}, "event: response.incomplete"),
    "/v1/messages": ({"messages": MESSAGES, "max_tokens": 4}, "event: message_stop"),
    "/v1/completions": ({"prompt": "Hi", "max_tokens": 4}, "data: [DONE]"),
}
KINDS = [(route, stream) for route in APIS for stream in (False, True)]


def documented(start, **replacements):
    """The arguments of the page's command that starts with these words."""
    page = (ROOT / "docs/scaling.md").read_text().replace("\\\n", "")
    words = shlex.split(re.search(rf"(?m)^{start} (.*)", page)[1])
    return [str(replacements.get(word, word)) for word in words]


class Fleet:
    def __init__(self, servers, http, metrics_url):
        self.servers, self.http, self.metrics_url = servers, http, metrics_url

    def ask(self, route, stream):
        """Returns None for a whole reply of four tokens, and otherwise what came."""
        body, ending = APIS[route]
        try:
            reply = self.http.post(route, json=body | {"stream": stream, "ignore_eos": True})
        except httpx.TransportError as error:
            return repr(error)
        if not reply.is_success:
            return f"{reply.status_code} {reply.text}"
        if stream:
            return None if ending in reply.text and '"error":{' not in reply.text.replace(" ", "") else reply.text
        usage = reply.json()["usage"]
        return None if usage.get("completion_tokens", usage.get("output_tokens")) == 4 else reply.text

    def is_healthy(self, server):
        return next(
            each["is_healthy"] for each in self.http.get("/workers").json()["workers"] if each["url"] == server.url
        )

    def loads(self):
        loads = {each["worker"]: each["load"] for each in self.http.get("/get_loads").json()["workers"]}
        return [loads[server.url] for server in self.servers]

    @contextlib.contextmanager
    def traffic(self):
        """A client for each kind of request. Gives the list of their kinds and results, which grows."""
        results, is_over = [], threading.Event()

        def client(route, stream):
            while not is_over.is_set():
                results.append(((route, stream), self.ask(route, stream)))

        with ThreadPoolExecutor(len(KINDS)) as pool:
            clients = [pool.submit(client, *kind) for kind in KINDS]
            try:
                yield results
            finally:
                is_over.set()
        for each in clients:
            each.result()

    @contextlib.contextmanager
    def endless_streams(self):
        """One on each server, in their order. Prompts that share nothing go to the least loaded."""
        with contextlib.ExitStack() as stack:
            streams = {}
            for token in (100, 200):
                before = self.loads()
                body = ENDLESS | {"prompt": [token], "stream": True}
                reply = stack.enter_context(self.http.stream("POST", "/v1/completions", json=body))
                assert reply.status_code == 200
                index = [now - then for now, then in zip(self.loads(), before, strict=True)].index(1)
                streams[index] = reply.iter_lines()
            yield streams[0], streams[1]


@contextlib.contextmanager
def routed(servers):
    port, metrics_port = free_port(), free_port()
    urls = {f"http://host{number}:8000": each.url for number, each in enumerate(servers, 1)}
    replacements = urls | {"0.0.0.0": "127.0.0.1", "30000": port, "$TSLLM_API_KEY": KEY}
    command = [ROUTER, *documented("vllm-router", **replacements), "--prometheus-port", str(metrics_port)]
    command += ["--prometheus-host", "127.0.0.1"]
    options = {"headers": {"Authorization": f"Bearer {KEY}"}, "timeout": 120, "trust_env": False}
    with (
        (servers[0].folder / "router.log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", **options) as http,
    ):

        def is_up():
            assert process.poll() is None, Path(log.name).read_text()
            with contextlib.suppress(httpx.TransportError):
                return http.get("/health").is_success

        try:
            wait_for(is_up)
            yield Fleet(servers, http, f"http://127.0.0.1:{metrics_port}/metrics")
        finally:
            process.kill()


@contextlib.contextmanager
def started(archive, folders):
    """Their shutdown delay never ends by itself, so that no test depends on how soon the router notices."""
    options = documented("tsllm serve model.mar", **{"0.0.0.0": "127.0.0.1", "5": 3600})
    options += ["--set", "num_threads=1"]
    with contextlib.ExitStack() as stack:
        servers = []
        for folder in folders:
            servers.append(stack.enter_context(serving(folder, archive, *options, wait=False, TSLLM_API_KEY=KEY)))
            stack.callback(begin_to_stop, servers[-1])  # leaving `serving` then sends the second signal
        wait_for(lambda: all(server.status("/ready") == 200 for server in servers), 300)
        yield servers


def begin_to_stop(server):
    if server.process.poll() is None and server.status("/health") == 200:
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: server.process.poll() is not None or server.status("/health") != 200)


def answered(server):
    return len(re.findall(r"POST /v1/(chat/completions|completions|responses|messages) 200", server.log))


def wait_until_each_client_has_asked_again(results):
    """Then every request that was under way has ended."""
    count = len(results)
    wait_for(lambda: {kind for kind, _ in results[count:]} == set(KINDS))


@pytest.fixture(scope="module")
def servers(archive, tmp_path_factory):
    with started(archive, [tmp_path_factory.mktemp("server") for _ in range(2)]) as servers:
        yield servers


@pytest.fixture(scope="module")
def fleet(servers):
    with routed(servers) as fleet:
        yield fleet


def test_every_api_answers_whole_and_streamed(fleet):
    assert [fleet.ask(*kind) for kind in KINDS] == [None] * len(KINDS)
    body = {"messages": MESSAGES, "max_tokens": 8, "seed": 1}
    through, direct = (http.post(CHAT, json=body).json() for http in (fleet.http, fleet.servers[0].http))
    assert through["choices"] == direct["choices"]
    refusal = fleet.http.post(CHAT, json=body | {"no_stop_trim": True})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "no_stop_trim")
    assert fleet.http.post(CHAT, json=body, headers={"Authorization": "Bearer wrong"}).status_code == 401


def test_the_router_and_a_picker_see_each_servers_load(fleet):
    def gauge(name):
        text = httpx.get(f"{fleet.servers[0].url}/metrics/pod", trust_env=False).text
        (value,) = re.findall(rf"(?m)^vllm:{name}\{{.*\}} (\S+)$", text)
        return float(value)

    wait_for(lambda: fleet.loads() == [0, 0])
    with fleet.endless_streams():
        assert fleet.loads() == [1, 1]
        wait_for(lambda: gauge("num_requests_running") == 1 and 0 < gauge("kv_cache_usage_perc") < 1)
    wait_for(lambda: fleet.loads() == [0, 0])
    server = fleet.servers[0]
    blocks = int(server.metric("kv_cache_size_tokens") / server.metric("kv_cache_block_size_tokens"))
    assert f'num_gpu_blocks="{blocks}"' in server.http.get("/metrics").text


def test_the_router_gets_the_tokens_of_a_chat_with_tools(fleet):
    """It routes by load alone when it does not. A server may answer too late for it, and so this asks until one has."""
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    body = {"messages": MESSAGES, "tools": [tool], "tool_choice": "none", "max_tokens": 1}

    def num_hits():
        assert fleet.http.post(CHAT, json=body).is_success
        text = httpx.get(fleet.metrics_url, trust_env=False).text
        return sum(map(float, re.findall(r'(?m)^\w+\{.*"prefix_hit".*\} (\S+)$', text)))

    before = num_hits()
    wait_for(lambda: num_hits() > before)


def test_a_server_is_drained_under_traffic_with_no_failed_request(fleet):
    """The last test of this fleet."""
    leaving, staying = fleet.servers
    counts = answered(leaving), answered(staying)
    with fleet.traffic() as results:
        wait_for(lambda: answered(leaving) > counts[0] and answered(staying) > counts[1])
        leaving.process.send_signal(signal.SIGTERM)
        wait_for(lambda: not fleet.is_healthy(leaving))
        assert (leaving.status("/health"), leaving.status("/v2/health/live")) == (503, 200)
        wait_until_each_client_has_asked_again(results)
        leaving.process.send_signal(signal.SIGTERM)
        assert leaving.process.wait(60) == 0
        wait_until_each_client_has_asked_again(results)
    assert [result for _, result in results if result] == []


def test_a_killed_server_fails_only_its_own_requests(archive, servers, tmp_path):
    survivor = servers[1]
    with started(archive, [tmp_path]) as (victim,), routed([victim, survivor]) as fleet:
        already_logged = len(survivor.log)
        with fleet.endless_streams() as (lost, kept), fleet.traffic() as results:
            wait_until_each_client_has_asked_again(results)
            assert [result for _, result in results if result] == []
            victim.kill()
            with pytest.raises(httpx.TransportError):
                list(lost)
            wait_for(lambda: not fleet.is_healthy(victim))
            wait_until_each_client_has_asked_again(results)
            settled = len(results)
            wait_until_each_client_has_asked_again(results)
            assert json.loads(next(kept).removeprefix("data: "))["choices"]
            assert "failure=" not in survivor.log[already_logged:]
        assert [result for _, result in results[settled:] if result] == []
        failures = [(kind, result) for kind, result in results if result]
        # A broken reply, or the router's word that it could not reach that server. Whole chats were sent again.
        assert all("Error(" in result or victim.url in result for _, result in failures), failures
        assert not {kind for kind, _ in failures} & {(CHAT, False), ("/v1/completions", False)}
        assert not re.search(r"POST \S+ [45](?!99)\d\d ", survivor.log[already_logged:])
