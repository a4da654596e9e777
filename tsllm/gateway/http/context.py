"""What all the routes share: the registry, the reader of bodies, and whether the server is starting or stopping."""

from aiohttp import web

from tsllm.errors import RequestError
from tsllm.gateway.control.registry import Registry
from tsllm.gateway.control.version import ModelVersion
from tsllm.gateway.http.bodies import BodyReader
from tsllm.gateway.http.errors import not_registered


class RouteContext:
    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.bodies = BodyReader()
        self.is_starting = True  # until the models of the command line, and those of the last run, have loaded
        self.is_draining = False  # from the first signal, also while requests are still taken

    @property
    def is_ready(self) -> bool:
        return self.registry.ready and not (self.is_starting or self.is_draining)

    def check_started(self) -> None:
        """For a change, since the start may yet restore the very model that it is about."""
        if self.is_starting:
            raise RequestError("The server is still loading its models.", status=503, code="not_ready")

    def find(self, name: object, version: str | None = None, task: str | tuple[str, ...] | None = None) -> ModelVersion:
        try:
            return self.registry.find(name, version, task)
        except RequestError as error:
            if error.status != 404 or not isinstance(name, str):
                raise
            raise not_registered(name[:200], version if name in self.registry.cards else None, error) from None

    def find_by_path(self, request: web.Request) -> ModelVersion:
        name = request.match_info["name"]
        found = self.find(name, request.match_info.get("version"))
        label(request, found, name)
        return found


def label(request: web.Request, version: ModelVersion, named: object) -> None:
    """For the log and the metrics. `named` is what the request called its model."""
    request["model"] = version.name
    if isinstance(named, str) and named in version.adapters:
        request["adapter"] = named


def is_ordinary(version: ModelVersion) -> bool:
    return version.card.get("task") == "predict"
