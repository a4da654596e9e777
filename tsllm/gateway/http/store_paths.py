"""Turns a management request's `url` or `lora_path` into a path. An archive is code, so it must lie in the store."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from tsllm.gateway.http.errors import TorchServeError

_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_FILE_URL = re.compile(r"file://(?:localhost)?(/.*)", re.IGNORECASE | re.DOTALL)
_ADVICE = "Only what lies inside the store can be named."


def find_in_store(store: Path, given: str) -> Path:
    """`given` is a name in the store, or a path or a file: URL that leads into it. Raises a 404 otherwise.

    The reply for a path outside the store is the same whether it exists or not.
    """
    if match := _FILE_URL.fullmatch(given):
        text = unquote(match[1])
    elif _URL.match(given):
        raise _not_found(f"Given URL {given} does not match any allowed URL(s)")
    else:
        text = given
    if ".." in re.split(r"[/\\]", text):
        raise _not_found(f"Relative path is not allowed in url: {given}")
    root = Path(os.path.realpath(store))
    try:
        # TorchServe also takes "model_store/m.mar", a path from its working folder.
        inside = [path for path in (store / text, Path(text)) if _is_inside(root, path)]
        if not inside:
            raise _not_found(f"Model not found at: {given}. {_ADVICE}")
        if not (found := next((path for path in inside if path.is_file() or path.is_dir()), None)):
            raise _not_found(f"Model not found at: {given}")
        if link := _link_out_of(root, found, set()):
            raise _not_found(f"{given} has a link, {link.name}, that leads out of the store. {_ADVICE}")
    except (OSError, ValueError):  # a name that is too long, or has a NUL or half of a surrogate pair
        raise _not_found(f"Model not found at: {given}") from None
    return found.absolute()


def _is_inside(root: Path, path: Path) -> bool:
    return root in Path(os.path.realpath(path)).parents


def _link_out_of(root: Path, folder: Path, seen: set[str]) -> Path | None:
    if not folder.is_dir() or (real := os.path.realpath(folder)) in seen:
        return None
    seen.add(real)
    for path in folder.iterdir():
        if path.is_symlink() and not _is_inside(root, path):
            return path
        if link := _link_out_of(root, path, seen):
            return link
    return None


def _not_found(message: str) -> TorchServeError:
    return TorchServeError(message, "ModelNotFoundException", status=404, code="not_in_store")
