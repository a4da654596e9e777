"""tsllm serve"""

import contextlib
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from tsllm.cli import options
from tsllm.errors import SettingsError, TsllmError
from tsllm.settings import Settings


def serve(
    models: Annotated[list[str], typer.Argument(metavar="MODEL_OR_ARCHIVE...", help="Archives, hub ids or folders.")],
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="For requests. Default: the config's, 8080.")
    ] = None,
    ts_config: Annotated[Path | None, typer.Option(metavar="FILE", help="TorchServe properties to change.")] = None,
    name: options.Name = None,
    store: options.Store = Path("model_store"),
    force: options.Force = False,
    quantize: options.Quantize = None,
    handler: options.Handler = "text",
    revision: options.Revision = None,
    adapter: options.Adapter = None,
    trust_remote_code: options.Trust = False,
    config: options.Config = None,
    assignments: options.Set = None,
) -> None:
    """Build archives where needed, and serve them on a private TorchServe until Ctrl-C."""
    from tsllm.archive.builder import Build, Recipe, default_name
    from tsllm.archive.layout import check_name_and_version
    from tsllm.archive.reader import Archive, is_archive
    from tsllm.cli.build import write
    from tsllm.server.config import ServerConfig
    from tsllm.server.java import java_problem
    from tsllm.server.torchserve import TorchServe

    settings = options.read_settings(config, assignments, quantize, trust_remote_code)
    if (name or revision or adapter or handler != "text" or settings != Settings()) and any(map(is_archive, models)):
        raise SettingsError("An archive keeps the name, handler and settings that it was built with. Build it again.")
    if problem := java_problem():
        raise TsllmError(problem)
    server_config = ServerConfig.load(ts_config, port)
    server_config.check_ports()

    names = [Archive(model).name if is_archive(model) else name or default_name(model) for model in models]
    if len(set(names)) < len(names):
        raise SettingsError(f"Each model needs a name of its own, and these are named {', '.join(names)}.")
    archives = []
    for model, model_name in zip(models, names, strict=True):
        check_name_and_version(model_name, "1.0")
        if is_archive(model):
            archives.append(Archive(model))
            continue
        job = Build(
            Recipe(
                model, model_name, store=store, handler=handler, settings=settings, revision=revision, adapter=adapter
            )
        )
        if not job.is_current():
            job.recipe.check_target(force=force or job.is_rebuild())
            write(job)
        archives.append(Archive(job.recipe.target))

    def show(message: str) -> None:
        print(message, file=sys.stderr, flush=True)

    with contextlib.suppress(KeyboardInterrupt), TorchServe(archives, server_config, show) as server:
        show(f"Starting TorchServe. Its logs are in {server.folder}/logs until it stops.")
        server.wait_until_ready()
        url, key = server_config.url("inference_address"), server.key("inference")
        for archive in archives:
            route = f"{url}/predictions/{archive.name}"
            headers = f"-H {shlex.quote(f'Authorization: Bearer {key}')} -H 'Content-Type: text/plain'"
            print(f"\n{archive.name} is ready. Try:\n\n  curl -X PUT {route} {headers} -d 'Once upon a time'\n")
            print(f"OpenAI clients take the base URL {route}/{archive.version}/v1 and the same key.")
        print("Ctrl-C stops the server.", flush=True)
        server.wait()
