"""tsllm swap"""

from pathlib import Path
from typing import Annotated

import typer

from tsllm.errors import SettingsError
from tsllm.utils.files import read_json

_DEFAULT_KEY_FILE = Path("key_file.json")


def swap(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The model, as it is registered.")],
    archive: Annotated[str, typer.Argument(metavar="ARCHIVE", help="A new version's file name in the model store.")],
    management: Annotated[str, typer.Option(metavar="URL")] = "http://127.0.0.1:8081",
    inference: Annotated[str, typer.Option(metavar="URL")] = "http://127.0.0.1:8080",
    key_file: Annotated[Path | None, typer.Option(help="TorchServe's. Default: key_file.json, if it is here.")] = None,
    grace_period: Annotated[float, typer.Option(min=1, help="Seconds to wait for the old version's requests.")] = 600,
) -> None:
    """Replace a model on a stock TorchServe with a new version, and cut no request."""
    from tsllm.torchserve.swap import Swap

    urls = {"management": management, "inference": inference}
    stored = read_json(key_file or _DEFAULT_KEY_FILE, optional=key_file is None)
    try:
        keys = {api: str(stored[api]["key"]) for api in urls if stored}
    except (KeyError, TypeError):
        raise SettingsError(f"{key_file or _DEFAULT_KEY_FILE} is not the key file that TorchServe writes.") from None
    Swap(name, urls, keys, lambda line: print(line, flush=True)).run(Path(archive).name, grace_period)
