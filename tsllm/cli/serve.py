"""tsllm serve"""

import contextlib
import os
import re
import shlex
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tsllm.cli import options
from tsllm.errors import SettingsError, about
from tsllm.settings import Settings
from tsllm.utils.files import read_text
from tsllm.utils.findings import enforce

if TYPE_CHECKING:
    from tsllm.archive.builder import Recipe
    from tsllm.archive.reader import Archive


class LogFormat(StrEnum):
    text = "text"
    json = "json"


def serve(
    context: typer.Context,
    models: Annotated[
        list[str] | None, typer.Argument(metavar="MODEL_OR_ARCHIVE...", help="Default: the one in TSLLM_MODEL.")
    ] = None,
    host: Annotated[str, typer.Option(envvar="TSLLM_HOST", help="The gateway's address.")] = "127.0.0.1",
    port: options.Port = 8000,
    api_key: options.ApiKey = None,
    api_key_file: Annotated[Path | None, typer.Option(envvar="TSLLM_API_KEY_FILE", help="Holds the key.")] = None,
    allow_no_key: Annotated[
        bool, typer.Option("--allow-no-key", envvar="TSLLM_ALLOW_NO_KEY", help="Serve beyond loopback with no key.")
    ] = False,
    allowed_origins: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ORIGIN", envvar="TSLLM_ALLOWED_ORIGINS", help="A site whose pages may call the server. Repeatable."
        ),
    ] = None,
    replicas: options.Replicas = 1,
    max_waiting: Annotated[int, typer.Option(min=0, help="Requests that may wait for each model; more get 429.")] = 256,
    grace_period: Annotated[float, typer.Option(min=0, help="Seconds for running requests after SIGTERM.")] = 30,
    log_format: Annotated[LogFormat, typer.Option(case_sensitive=False)] = LogFormat.text,
    watch: Annotated[bool, typer.Option("--watch", help="Serve an archive anew when it is replaced.")] = False,
    ts_config: Annotated[Path | None, typer.Option(metavar="FILE", help="TorchServe properties to change.")] = None,
    name: options.Name = None,
    store: options.Store = Path("model_store"),
    force: options.Force = False,
    quantize: options.Quantize = None,
    handler: options.Handler = "text",
    extra_files: options.ExtraFiles = None,
    revision: options.Revision = None,
    adapter: options.Adapter = None,
    trust_remote_code: options.Trust = False,
    config: options.Config = None,
    assignments: options.Set = None,
    draft: options.Draft = None,
    calibration: options.Calibration = None,
    lora: options.Lora = None,
) -> None:
    """Build archives where needed, and serve them through a gateway until Ctrl-C."""
    import asyncio

    from tsllm.archive import overrides
    from tsllm.archive.builder import Recipe
    from tsllm.doctor.host import check_java, check_ports
    from tsllm.doctor.properties import check_served, is_loopback
    from tsllm.gateway.access_log import AccessLog
    from tsllm.gateway.http.cors import Origins
    from tsllm.gateway.supervisor import GatewayOptions, Supervisor
    from tsllm.torchserve.config import ServerConfig
    from tsllm.torchserve.deployment import Deployment
    from tsllm.utils.scratch import scratch_folder

    if not (models := models or [model for model in [os.environ.get("TSLLM_MODEL")] if model]):
        raise SettingsError("Name what to serve: an archive, a hub id or a model folder.")
    key, origins = _key(api_key, api_key_file), Origins(allowed_origins or ())
    if not key and not is_loopback(host) and not allow_no_key:
        raise SettingsError(f"Anyone who reaches {host} could use the model. Give --api-key, or else --allow-no-key.")
    given = options.given_settings(config, assignments, quantize, trust_remote_code, draft, lora)
    settings = replace(Settings.parse(overrides.merged({}, given)), lora_modules=None)  # laid over, and not built in
    recipe = Recipe("", name or "", store=store, handler=handler, settings=settings, revision=revision)
    recipe = replace(
        recipe,
        extra_files=options.split_paths(extra_files),
        adapter=options.one_adapter(adapter),
        calibration=calibration,
    )
    access_log, server_config = (
        AccessLog(as_json=log_format is LogFormat.json),
        ServerConfig.load(ts_config).on_free_ports(port),
    )
    context.call_on_close(access_log.flush)  # before any error's own message
    addresses = {"--port": (host, port)} | server_config.addresses()
    enforce([*check_java(), *check_served(server_config), *check_ports(addresses)], access_log.event)
    archives = _archives(models, recipe, force=force)
    given.pop("speculative_model", None)  # it is in the archives now
    deployment = Deployment(archives, given, replicas)
    enforce(deployment.findings(), access_log.event)

    reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://{f'[{reachable}]' if ':' in reachable else reachable}:{port}"

    def announce() -> None:
        if log_format is LogFormat.json:
            access_log.event(f"Ready at {url}")
        else:
            access_log.flush()
            with contextlib.suppress(OSError):
                print(_invitation(url, deployment.archives, has_key=bool(key)), flush=True)

    with contextlib.suppress(KeyboardInterrupt), scratch_folder() as folder:
        deployment.fill(folder)
        access_log.event(f"Starting TorchServe, at {server_config.url('inference_address')} behind its own tokens.")
        gateway = GatewayOptions(host, port, key, max_waiting, grace_period, origins, watch)
        asyncio.run(Supervisor(deployment, server_config, gateway, access_log).run(announce))


def _key(given: str | None, path: Path | None) -> str | None:
    if given is not None and path:
        raise SettingsError("There is a key in --api-key or TSLLM_API_KEY, and another in a file. Give one.")
    key = read_text(path, SettingsError).strip() if path else given and given.strip()
    if key is not None and not re.fullmatch(r"[!-~]{1,1024}", key):
        raise SettingsError("The API key must be 1 to 1024 printable ASCII characters, with no spaces.")
    return key


def _archives(models: list[str], recipe: "Recipe", *, force: bool) -> "list[Archive]":
    """`recipe` has the options, with no model."""
    from tsllm.archive.builder import Build, default_name
    from tsllm.archive.reader import Archive, is_archive
    from tsllm.cli.build import write
    from tsllm.platform.devices import has_driver

    if any(map(is_archive, models)):
        built_in = {"--handler": recipe.handler != "text", "--extra-files": recipe.extra_files}
        built_in |= {"--revision": recipe.revision, "--adapter": recipe.adapter}
        built_in |= {"--draft": recipe.settings.speculative_model, "--calibration": recipe.calibration}
        if flag := next((flag for flag, is_given in built_in.items() if is_given), None):
            raise SettingsError(f"{flag} changes what an archive holds. Build it again with that.")
    opened = {}
    for model in filter(is_archive, models):
        with about(model if len(models) > 1 else None):
            opened[model] = Archive(model)
    names = [recipe.name or (opened[model].name if model in opened else default_name(model)) for model in models]
    if len(set(names)) < len(names):
        raise SettingsError(f"Each model needs a name of its own, and these are named {', '.join(names)}.")
    archives = []
    for model, name in zip(models, names, strict=True):
        label = name if len(models) > 1 else None
        with about(label):
            if model in opened:
                archives.append(opened[model].served_as(name, {}))
                continue
            job = Build(replace(recipe, model=model, name=name, keeps_fp8=has_driver()))
            job.findings = [each.about(label) if each.level == "warning" else each for each in job.findings]
            if not job.is_current():
                job.recipe.check_target(force=force or job.is_rebuild())
                write(job)
            archives.append(Archive(job.recipe.target))
    return archives


def _invitation(url: str, archives: "list[Archive]", *, has_key: bool) -> str:
    header = ' -H "Authorization: Bearer $TSLLM_API_KEY"' * has_key
    bodies = dict.fromkeys(("generate", "embed"), "Once upon a time") | {
        "rerank": '{"query": "cat", "documents": ["dog", "kitten"]}'
    }
    calls = "".join(
        f"  curl {shlex.quote(f'{url}/predictions/{a.name}')}{header} -d '{bodies[a.manifest.task]}'\n"
        for a in archives
    )
    names = " or ".join(name for archive in archives for name in (archive.name, *archive.lora_names))
    chats = any(archive.manifest.task == "generate" for archive in archives)
    return (
        f"\nReady. {f'Open {url} to chat, or try' if chats else 'Try'}:\n\n{calls}\n"
        f"OpenAI clients take the base URL {url}/v1 and the model {names}.\n"
        + f"Anthropic clients take the base URL {url}.\n" * chats
        + "Ctrl-C stops the server."
    )
