"""Sends a workload to a completions route, and times each token."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from tsllm.bench.workloads import Job
from tsllm.errors import TsllmError

REQUEST_SECONDS = 3600


@dataclass(frozen=True)
class Target:
    name: str
    url: str  # the base, such as http://127.0.0.1:8080/v1
    model: str | None = None  # None: the first that the server lists
    api_key: str | None = None


@dataclass
class Timing:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the events with text, if streamed
    finished: float = 0
    prompt_tokens: int = 0
    output_tokens: int = 0


class Client:
    def __init__(self, target: Target, *, stream: bool = True) -> None:
        self._target = target
        self._stream = stream
        self._model = target.model

    async def __aenter__(self) -> "Client":
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self._target.api_key}"} if self._target.api_key else None,
            timeout=aiohttp.ClientTimeout(total=REQUEST_SECONDS),
            connector=aiohttp.TCPConnector(limit=0, force_close=True),  # some servers drop idle connections unasked
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def complete(self, job: Job, **options: Any) -> Timing:
        try:
            if self._model is None:
                async with await self._send("GET", "models") as response:
                    self._model = (await response.json(content_type=None))["data"][0]["id"]
            return await self._complete(job, options)
        except (TimeoutError, aiohttp.ClientError) as error:
            raise TsllmError(f"{self._target.url} did not answer: {error or 'timed out'}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise TsllmError(f"{self._target.url} did not answer as OpenAI's API does: {error!r}") from None

    async def _complete(self, job: Job, options: dict[str, Any]) -> Timing:
        body: dict[str, Any] = {
            "model": self._model,
            "prompt": job.prompt,
            "max_tokens": job.new_tokens,
            "ignore_eos": True,
        }
        body |= {"temperature": 0, **options}
        if self._stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        timing, usage = Timing(time.perf_counter()), {}
        async with await self._send("POST", "completions", body) as response:
            if not self._stream:
                usage = self._checked(await response.read())["usage"]
            async for line in response.content:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    event = self._checked(line[5:])
                    usage = event.get("usage") or usage
                    if any(choice.get("text") for choice in event.get("choices", ())):
                        timing.arrivals.append(time.perf_counter())
        timing.finished = time.perf_counter()
        timing.prompt_tokens, timing.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
        if timing.output_tokens != job.new_tokens:
            raise TsllmError(
                f"{self._target.url} gave {timing.output_tokens} tokens of {job.new_tokens}. "
                "It must honour ignore_eos, or the servers would not do the same work."
            )
        return timing

    async def _send(self, method: str, route: str, body: object = None) -> aiohttp.ClientResponse:
        url = f"{self._target.url.rstrip('/')}/{route}"
        response = await self._session.request(method, url, json=body, allow_redirects=False)
        if response.status != 200:
            raise TsllmError(f"{url} answered {response.status}: {(await response.text(errors='replace'))[:300]!r}")
        return response

    def _checked(self, data: bytes) -> Any:
        reply = json.loads(data)
        if reply.get("error"):
            raise TsllmError(f"{self._target.url} answered with an error: {reply['error']!r}")
        return reply


def run_jobs(
    target: Target, jobs: list[Job], clients: int, *, stream: bool, on_reply: Callable[[], None] = lambda: None
) -> list[Timing]:
    """After one request to warm the server up, which is not counted."""
    queue, timings = iter(jobs), []

    async def one_client(client: Client) -> None:
        for job in queue:
            timings.append(await client.complete(job))
            on_reply()

    async def run() -> None:
        async with Client(target, stream=stream) as client:
            await client.complete(Job("Warm up", 4))
            await asyncio.gather(*(one_client(client) for _ in range(clients)))

    asyncio.run(run())
    return timings
