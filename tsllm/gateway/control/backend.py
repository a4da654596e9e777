"""TorchServe as the gateway sees it."""

import asyncio
import contextlib
import json
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

import aiohttp
from aiohttp import web

from tsllm.errors import RequestError, shown
from tsllm.gateway.control.balancer import Balancer, Replica
from tsllm.gateway.http import relay
from tsllm.gateway.metrics import GatewayMetrics
from tsllm.protocols.http import relayed
from tsllm.protocols.http.body import MAX_BODY_BYTES
from tsllm.torchserve.config import ServerConfig
from tsllm.torchserve.store import StoredModel

# A handler of the user's own sees the client's headers, but for the key and those that TorchServe would obey.
_NOT_FORWARDED = re.compile(
    r"authorization|x-api-key|cookie|host|connection|keep-alive|upgrade|expect|te|trailer|transfer-encoding|url_path|"
    r"describe|explain|(?:content-|accept-encoding|proxy-|ts_|x-tsllm-).*",
    re.IGNORECASE,
)
_MOST_FORWARDED_BYTES = 6000  # TorchServe takes 8,192 in all


class Model:
    def __init__(self, stored: StoredModel, max_waiting: int) -> None:
        self.name, self.version = stored.name, stored.version
        self.loras = stored.loras
        self.balancer = Balancer(stored.replicas, stored.slots, max_waiting, stored.version)
        self.card: dict[str, Any] = {"id": self.name, "object": "model"}  # until the handler has given its own

    @property
    def cards(self) -> dict[str, dict[str, Any]]:
        """Its own and its adapters', by name."""
        return {self.name: self.card} | {name: self.card | {"id": name, "parent": self.name} for name in self.loras}

    @property
    def max_body_bytes(self) -> int:
        """An older worker's card has none."""
        return int(self.card.get("max_body_bytes", MAX_BODY_BYTES))

    def switch_to(self, stored: StoredModel, card: dict[str, Any]) -> list[Replica]:
        self.version, self.loras, self.card = stored.version, stored.loras, card
        return self.balancer.replace(stored.replicas, stored.slots, stored.version)


class Backend:
    """Make it inside the event loop, and close it."""

    def __init__(self, models: Sequence[StoredModel], config: ServerConfig, max_waiting: int) -> None:
        self.models = {model.name: Model(model, max_waiting) for model in models}
        self.own_metrics = GatewayMetrics(self.models)
        self.key = ""  # TorchServe's, new at each of its starts
        self._url, self._metrics_url = config.url("inference_address"), config.url("metrics_address")
        self._breakers: dict[Callable[[], None], str] = {}  # each ends one exchange with the replica of that name
        self._session = aiohttp.ClientSession(
            # TorchServe sees that a client has gone by its connection, and does not keep every one open.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Content-Type", "Accept-Encoding", "Accept", "User-Agent"),
        )

    async def close(self) -> None:
        await self._session.close()

    @property
    def ready(self) -> bool:
        return all(model.balancer.is_healthy for model in self.models.values())

    def set_ready(self, replicas: set[str]) -> None:
        """Requests on a replica that is no longer ready fail now, since TorchServe may never end them."""
        for breaker in [breaker for breaker, name in self._breakers.items() if name not in replicas]:
            del self._breakers[breaker]
            breaker()
        for model in self.models.values():
            model.balancer.set_ready(replicas)

    def stop_using(self, name: str) -> None:
        """A replica's worker finishes the requests that it has, and then ends."""
        for model in self.models.values():
            model.balancer.stop_using(name)

    def find(self, name: object, version: str | None = None, task: str | None = None) -> Model:
        """The model that has this name, or such an adapter. A request need not name the only one for its task."""
        models = list(self.models.values())
        if name in (None, ""):
            suited = [model for model in models if len(models) == 1 or model.card.get("task", "generate") == task]
            if len(suited) != 1:
                raise RequestError(f"The request must name its model: {', '.join(self.models)}.", "model")
            return suited[0]
        model = next((model for model in models if name == model.name or name in model.loras), None)
        if model is None:
            served = ", ".join(name for model in models for name in model.cards)
            message = f"There is no model {shown(name)}. This server has {served}."
            raise RequestError(message, "model", status=404, code="model_not_found")
        if version not in (None, model.version):
            raise RequestError(f"{name} has version {model.version}, not {shown(version)}.", status=404)
        return model

    async def fetch_cards(self) -> None:
        for model in [model for model in self.models.values() if "created" not in model.card]:
            model.card = await self.card_of(model.balancer.replicas[0])

    async def card_of(self, replica: Replica) -> dict[str, Any]:
        async with self._post(replica, "v1/models", b"", {}) as response:
            _, body = await relay.read_whole(response, response.status, response.content_type)
            return dict(json.loads(body)["data"][0])

    async def is_alive(self, seconds: float) -> bool:
        """Whether the JVM answers at all."""
        try:
            async with self._session.get(f"{self._url}/ping", timeout=aiohttp.ClientTimeout(seconds)):
                return True
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def forward(
        self, request: web.Request, model: Model, route: str, body: bytes, content_type: str, prompt: str
    ) -> web.StreamResponse:
        sent = _own_headers(request) if model.card.get("forward_headers") else {}
        sent |= {"Content-Type": content_type} if content_type else {}
        if (name := request.get("named")) in model.loras:
            sent[relayed.MODEL_HEADER], prompt = name, name + prompt  # an adapter has a prefix cache of its own
        try:
            async with model.balancer.slot(prompt) as replica:
                sent[relayed.WAITED_HEADER] = f"{time.monotonic() - request['arrived']:.4f}"
                async with self._post(replica, route, body, sent) as upstream:
                    request["replica"], request["id"] = replica.name, upstream.headers.get("x-request-id", "")
                    headers = {"X-Request-Id": request["id"], "X-Content-Type-Options": "nosniff"}
                    return await relay.relay(request, upstream, headers)
        except (aiohttp.ClientError, TimeoutError):
            raise RequestError(relay.LOST, status=502, code="worker_lost") from None

    async def metrics(self) -> str:
        try:
            async with self._session.get(f"{self._metrics_url}/metrics", timeout=aiohttp.ClientTimeout(5)) as response:
                response.raise_for_status()
                text = await response.text()
        except (aiohttp.ClientError, TimeoutError):
            raise RequestError("TorchServe's metrics port does not answer.", status=503) from None
        return self.own_metrics.added_to(text, self.models)

    @contextlib.asynccontextmanager
    async def _post(
        self, replica: Replica, route: str, body: bytes, headers: dict[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = f"{self._url}/predictions/{replica.name}/{replica.version}/{route}".rstrip("/")
        headers = headers | {"Authorization": f"Bearer {self.key}"}
        async with asyncio.timeout(None) as waiting:
            with self._breakable(replica, lambda: waiting.reschedule(0)):
                response = await self._session.post(url, data=body, headers=headers, allow_redirects=False)
        async with response:
            with self._breakable(replica, response.close):
                yield response

    @contextlib.contextmanager
    def _breakable(self, replica: Replica, breaker: Callable[[], None]) -> Iterator[None]:
        if not replica.ready:
            breaker()
        else:
            self._breakers[breaker] = replica.name
        try:
            yield
        finally:
            self._breakers.pop(breaker, None)


def _own_headers(request: web.Request) -> dict[str, str]:
    headers = {str(name): value for name, value in request.headers.items() if not _NOT_FORWARDED.fullmatch(name)}
    if sum(len(name) + len(value) + 4 for name, value in headers.items()) > _MOST_FORWARDED_BYTES:
        raise RequestError(f"The headers are over the limit of {_MOST_FORWARDED_BYTES} bytes.", status=431)
    if wrong := [name for name, value in headers.items() if not (value.isascii() and value.isprintable())]:
        raise RequestError(f"The header {shown(wrong[0])} is not printable ASCII.")
    return headers
