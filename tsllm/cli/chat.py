"""tsllm chat"""

import contextlib
import http.client
import json
import re
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from tsllm.cli import options
from tsllm.cli.output import printable
from tsllm.errors import TsllmError, shown


def chat(
    url: Annotated[str, typer.Argument(help="A server, or any OpenAI-style base URL.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, typer.Option(help="Default: the first that the server lists.")] = None,
    api_key: options.ApiKey = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0)] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1)] = None,
) -> None:
    """Talk to a running server. Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D leaves."""
    server = _Server(url, api_key)
    with server.request("models") as response:
        cards = json.load(response)["data"]
        model = model or next((card for card in cards if card.get("task", "generate") == "generate"), cards[0])["id"]
    sampling = {"temperature": temperature, "max_tokens": max_tokens}
    body = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
    body |= {key: value for key, value in sampling.items() if value is not None}
    opening = [{"role": "system", "content": system}] if system else []
    messages = list(opening)
    for line in _lines(printable(model)):
        if line.strip() == "/clear":
            messages = list(opening)
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": _print_reply(server, body | {"messages": asked})}]
            except TsllmError as error:
                if not sys.stdin.isatty():
                    raise
                print(printable(f"Error: {error}"), file=sys.stderr)


def _lines(model: str) -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - gives input() editing and a history
        print(f"Talking to {model}. Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D leaves.")
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("\n> " if interactive else "")


def _print_reply(server: "_Server", body: dict[str, Any]) -> str:
    text, tokens, started = "", 0, time.perf_counter()
    with contextlib.suppress(KeyboardInterrupt), server.request("chat/completions", body) as response:
        for line in response:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            event = json.loads(line[5:])
            if error := event.get("error"):
                raise TsllmError(error["message"])
            tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
            for delta in (choice["delta"] for choice in event["choices"]):
                typer.secho(printable(delta.get("reasoning_content") or ""), dim=True, nl=False, err=True)
                print(printable(piece := delta.get("content") or ""), end="", flush=True)
                text += piece
    print()
    if tokens:
        typer.secho(f"{tokens} tokens, {tokens / (time.perf_counter() - started):.1f} tokens/s", dim=True, err=True)
    return text


class _Server:
    def __init__(self, url: str, key: str | None) -> None:
        url = url if "://" in url else f"http://{url}"
        if not url.startswith(("http://", "https://")):
            raise TsllmError(f"{shown(url)} is not an http or https URL.")
        self._base, self._key = url.rstrip("/").removesuffix("/v1") + "/v1", key
        is_local = re.match(r"https?://(localhost|127\.[\d.]+|0\.0\.0\.0|\[::1\])(:|/|$)", url, re.IGNORECASE)
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))

    @contextlib.contextmanager
    def request(self, route: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        try:
            data = None if body is None else json.dumps(body).encode()
            request = urllib.request.Request(f"{self._base}/{route}", data, {"Content-Type": "application/json"})
            if self._key:
                request.add_unredirected_header("Authorization", f"Bearer {self._key.strip()}")
            with self._opener.open(request, timeout=600) as response:
                yield response
        except urllib.error.HTTPError as error:
            reason = error.read(2000).decode(errors="replace")
            with contextlib.suppress(ValueError, LookupError, TypeError):
                reason = json.loads(reason)["error"]["message"]
            raise TsllmError(f"The server answered {error.code}: {reason}") from None
        except (OSError, http.client.HTTPException) as error:
            reason = str(getattr(error, "reason", error))
            raise TsllmError(f"{self._base} does not answer ({reason}). Is `tsllm serve` running?") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise TsllmError(f"{self._base} did not answer as OpenAI's API does, or the key is not ASCII.") from None
