"""Replaces a model's version on a stock TorchServe without cutting a reply: its own DELETE does not drain."""

import contextlib
import json
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote, urlencode

from tsllm.errors import TsllmError
from tsllm.protocols.routes import LOAD_ROUTE
from tsllm.torchserve.process import OPENER

_QUIET_POLLS = 3  # in a row, since a request may have been routed just before the switch
_POLL_SECONDS = 0.2


class RefusedError(TsllmError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Swap:
    """`urls` and `keys` are by API: "management" and "inference"."""

    def __init__(self, name: str, urls: Mapping[str, str], keys: Mapping[str, str], say: Callable[[str], None]) -> None:
        self._name, self._urls, self._keys, self._say = name, urls, keys, say
        self._path = f"models/{quote(name, safe='')}"

    def run(self, archive: str, grace_seconds: float) -> None:
        """`archive` is a name in the server's model store."""
        old = self._call("management", "GET", self._path)[0]["modelVersion"]
        before = self._versions()
        self._say(f"Loading {archive} beside {self._name} {old}.")
        options = {"url": archive, "model_name": self._name, "initial_workers": 1, "synchronous": "true"}
        try:
            self._call("management", "POST", f"models?{urlencode(options)}", timeout=None)
        except RefusedError as error:
            hints = {409: "Build it with a new --version.", 500: "`tsllm doctor --log logs/ts_log.log` says why."}
            raise TsllmError(f"{error} Version {old} still serves. {hints.get(error.status, '')}".rstrip()) from None
        new = max(self._versions() - before)
        self._call("management", "PUT", f"{self._path}/{new}/set-default")
        self._say(f"Version {new} is the default. Waiting for the requests of {old}.")
        self._drain(old, grace_seconds)
        self._call("management", "DELETE", f"{self._path}/{old}")
        self._say(f"Version {old} is unloaded.")

    def _versions(self) -> set[str]:
        return {model["modelVersion"] for model in self._call("management", "GET", f"{self._path}/all")}

    def _drain(self, version: str, grace_seconds: float) -> None:
        """The question waits in the same queue as the requests, so its answer leaves none out."""
        deadline, quiet = time.monotonic() + grace_seconds, 0
        path = f"predictions/{quote(self._name, safe='')}/{version}/{LOAD_ROUTE}"
        while quiet < _QUIET_POLLS:
            if (left := deadline - time.monotonic()) <= 0:
                raise TsllmError(
                    f"Version {version} still has requests after {grace_seconds:g} s, perhaps from clients that name "
                    f"it in their URL. It is left loaded; remove it with DELETE /{self._path}/{version}."
                )
            try:
                quiet = 0 if self._call("inference", "POST", path, timeout=left)["requests"] else quiet + 1
            except TimeoutError:
                quiet = 0
            except RefusedError as error:
                if error.status == 404:
                    self._say(f"That archive is too old to count its requests, so they get {grace_seconds:g} s.")
                    time.sleep(left)
                    return
                if error.status != 503:  # its queue is full
                    raise
            time.sleep(_POLL_SECONDS)

    def _call(self, api: str, method: str, path: str, timeout: float | None = 150) -> Any:
        url = f"{self._urls[api].rstrip('/')}/{path}"
        headers = {"Authorization": f"Bearer {self._keys[api]}"} if api in self._keys else {}
        try:
            with OPENER.open(urllib.request.Request(url, headers=headers, method=method), timeout=timeout) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            message = error.reason
            with contextlib.suppress(ValueError, KeyError, TypeError):
                message = json.load(error)["message"]
            raise RefusedError(f"TorchServe answered {error.code}: {str(message).rstrip('.')}.", error.code) from None
        except (urllib.error.URLError, ValueError) as error:
            reason = getattr(error, "reason", error)
            raise TsllmError(f"No TorchServe answers at {self._urls[api]}: {reason}. Give --{api}.") from None
