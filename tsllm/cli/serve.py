"""tsllm serve"""

import contextlib
import os
import shlex
import signal
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tsllm.cli import options
from tsllm.errors import SettingsError, about, shown
from tsllm.gateway import flags
from tsllm.settings import Settings
from tsllm.utils.findings import enforce
from tsllm.utils.sizes import parse_size

if TYPE_CHECKING:
    from tsllm.archive.builder import Recipe
    from tsllm.archive.ordinary import AnyArchive
    from tsllm.gateway.control.registry import Registry
    from tsllm.torchserve.config import ServerConfig

_KEY_VARIABLES = ("TSLLM_API_KEY", "TSLLM_API_KEY_FILE", "TSLLM_ADMIN_KEY", "TSLLM_ADMIN_KEY_FILE", "TSLLM_TLS_KEY")
_FOR_GIVEN_MODELS = ("name", "quantize", "extra_files", "revision", "adapter", "draft", "calibration", "lora")
_SAMPLE_BODIES = {  # by task, as curl's options
    **dict.fromkeys(("generate", "embed", "classify"), "-d 'Once upon a time'"),
    "rerank": """-d '{"query": "cat", "documents": ["dog", "kitten"]}\'""",
    "predict": "-T FILE",
}
_MOST_SAMPLES = 8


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
    api_key_file: flags.ApiKeyFile = None,
    admin_key: flags.AdminKey = None,
    admin_key_file: flags.AdminKeyFile = None,
    allow_no_key: flags.AllowNoKey = False,
    allowed_origins: flags.AllowedOrigins = None,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    otlp_endpoint: flags.OtlpEndpoint = None,
    metrics_show_keys: flags.MetricsShowKeys = False,
    on_demand: Annotated[
        bool, typer.Option("--on-demand", help="Serve every archive in the store, and load each when it is asked for.")
    ] = False,
    idle_timeout: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="Unload an on-demand model after so long idle. Default: 600."),
    ] = None,
    memory_limit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The memory for all the models together, such as 16GiB.")
    ] = None,
    replicas: options.Replicas = 1,
    max_waiting: Annotated[int, typer.Option(min=0, help="Requests that may wait for each model; more get 429.")] = 256,
    grace_period: Annotated[float, typer.Option(min=0, help="Seconds for running requests after SIGTERM.")] = 30,
    shutdown_delay: Annotated[
        float, typer.Option(min=0, help="Seconds to go on taking requests after SIGTERM, while health checks fail.")
    ] = 0,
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

    from tsllm.archive.builder import Recipe
    from tsllm.doctor.host import check_java, check_ports
    from tsllm.doctor.properties import check_served, is_loopback
    from tsllm.gateway.access_log import AccessLog
    from tsllm.gateway.control.options import DEFAULT_IDLE_SECONDS, RegistryOptions
    from tsllm.gateway.http.cors import Origins
    from tsllm.gateway.http.keys import Keys
    from tsllm.gateway.http.security import Security
    from tsllm.gateway.http.tls import Certificate
    from tsllm.gateway.monitoring import Monitoring
    from tsllm.gateway.server import GatewayOptions, serve_with_torchserve
    from tsllm.torchserve.config import ServerConfig
    from tsllm.utils.scratch import scratch_folder

    keys = Keys(api_key, api_key_file, admin_key, admin_key_file)
    security = Security(keys, Origins(allowed_origins or ()), Certificate.given(tls_cert, tls_key))
    signal.signal(signal.SIGHUP, lambda *_: security.reload())  # so that one during a build does not end it
    for variable in _KEY_VARIABLES:  # or every worker, and so every archive's code, would inherit them
        os.environ.pop(variable, None)
    models = models or [model for model in [os.environ.get("TSLLM_MODEL")] if model]
    if not (models or keys.has_admin or on_demand):
        raise SettingsError(
            "Name what to serve: an archive, a hub id or a model folder. "
            "Or give --store with --admin-key or --on-demand."
        )
    if not keys.required and not is_loopback(host) and not allow_no_key:
        raise SettingsError(f"Anyone who reaches {host} could use the model. Give --api-key, or else --allow-no-key.")
    _check_options(context, has_models=bool(models))
    most_bytes, store = _memory_limit(memory_limit), store.expanduser()
    if not models and not store.is_dir():
        raise SettingsError(f"The store {store} is not a folder. Make it, or name another with --store.")
    given = options.given_settings(config, assignments, quantize, trust_remote_code, draft, lora)
    recipe = Recipe("", name or "", store=store, handler=handler, settings=_to_build(given), revision=revision)
    recipe = replace(
        recipe,
        extra_files=options.split_paths(extra_files),
        adapter=options.one_adapter(adapter),
        calibration=calibration,
    )
    log, server_config = (
        AccessLog(as_json=log_format is LogFormat.json),
        ServerConfig.load(ts_config).on_free_ports(port),
    )
    context.call_on_close(log.flush)  # before any error's own message
    monitoring = Monitoring(log, otlp_endpoint, show_keys=metrics_show_keys)
    addresses = {"--port": (host, port)} | server_config.addresses()
    enforce([*check_java(), *check_served(server_config), *check_ports(addresses)], log.event)
    archives = _archives(models, recipe, given, force=force)
    for key in ("speculative_model", "mmproj"):  # these are in the archives now
        given.pop(key, None)
    fleet = RegistryOptions(
        settings=given,
        replicas=replicas,
        max_waiting=max_waiting,
        watch=watch,
        store=store,
        is_managed=keys.has_admin,
        on_demand=on_demand,
        idle_timeout=DEFAULT_IDLE_SECONDS if idle_timeout is None else idle_timeout,
        memory_limit=most_bytes,
    )
    gateway = GatewayOptions(host, port, grace_period, _default_workers(server_config), shutdown_delay)

    reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"{security.scheme}://{f'[{reachable}]' if ':' in reachable else reachable}:{port}"

    def announce(registry: "Registry") -> None:
        if log_format is LogFormat.json:
            log.event(f"Ready at {url}")
        else:
            log.flush()
            with contextlib.suppress(OSError):
                print(_invitation(url, registry.cards, has_key=keys.required, has_admin=keys.has_admin), flush=True)

    with contextlib.suppress(KeyboardInterrupt), scratch_folder() as folder:
        log.event(f"Starting TorchServe, at {server_config.url('inference_address')} behind its own tokens.")
        asyncio.run(
            serve_with_torchserve(archives, folder, server_config, fleet, gateway, security, monitoring, announce)
        )


def _check_options(context: typer.Context, *, has_models: bool) -> None:
    """Refuses an option that would have no effect."""
    given = context.params
    if given["idle_timeout"] is not None and not given["on_demand"]:
        raise SettingsError("--idle-timeout is for models that load on demand. Give --on-demand too.")
    for name in () if has_models else _FOR_GIVEN_MODELS:
        if given[name]:
            raise SettingsError(f"--{name.replace('_', '-')} is for a model on the command line, and there is none.")


def _memory_limit(text: str | None) -> int | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError, OverflowError):
        if size := parse_size(text):
            return size
    raise SettingsError(f"--memory-limit takes a size such as 16GiB or 500MB, not {shown(text)}.")


def _default_workers(config: "ServerConfig") -> int:
    text = config.properties["default_workers_per_model"]
    if not text.isdecimal():
        raise SettingsError(f"default_workers_per_model must be a whole number, not {shown(text)}.")
    return int(text)


def _to_build(given: dict[str, Any], name: str | None = None) -> Settings:
    """The settings for all models, with those for the one named. Adapters and folders are not built in."""
    from tsllm.archive import overrides

    own = overrides.for_model(given, name) if name else overrides.split(given)[0]
    settings = Settings.parse(overrides.merged({}, own))
    return replace(settings, lora_modules=None, prefix_cache_dir=None, prefix_cache_dir_bytes=None)


def _archives(models: list[str], recipe: "Recipe", given: dict[str, Any], *, force: bool) -> "list[AnyArchive]":
    """Opens the archives, and builds the other models. `recipe` has the options, with no model."""
    from tsllm.archive.builder import Build, default_name
    from tsllm.archive.files import is_archive
    from tsllm.archive.ordinary import open_archive
    from tsllm.cli.build import write
    from tsllm.platform.devices import has_driver

    if any(map(is_archive, models)):
        built_in = {"--handler": recipe.handler != "text", "--extra-files": recipe.extra_files}
        built_in |= {"--revision": recipe.revision, "--adapter": recipe.adapter}
        built_in |= {"--draft": recipe.settings.speculative_model, "--calibration": recipe.calibration}
        built_in |= {"mmproj": recipe.settings.mmproj}
        if flag := next((flag for flag, is_given in built_in.items() if is_given), None):
            raise SettingsError(f"{flag} changes what an archive holds. Build it again with that.")
    opened = {}
    for model in filter(is_archive, models):
        with about(model if len(models) > 1 else None):
            opened[model] = open_archive(model)
    names = [recipe.name or (opened[model].name if model in opened else default_name(model)) for model in models]
    versions = [opened[model].version if model in opened else recipe.version for model in models]
    if len(set(zip(names, versions, strict=True))) < len(names):
        raise SettingsError(f"Each model needs a name of its own, and these are named {', '.join(names)}.")
    archives = []
    for model, name in zip(models, names, strict=True):
        label = name if len(models) > 1 else None
        with about(label):
            if model in opened:
                archives.append(opened[model].served_as(name, {}))
                continue
            job = Build(
                replace(recipe, model=model, name=name, settings=_to_build(given, name), keeps_fp8=has_driver())
            )
            job.findings = [each.about(label) if each.level == "warning" else each for each in job.findings]
            if not job.is_current():
                job.claim_target(force=force)
                write(job)
            archives.append(open_archive(job.recipe.target))
    return archives


def _invitation(url: str, cards: dict[str, dict[str, Any]], *, has_key: bool, has_admin: bool) -> str:
    """What to try first. `cards` has the models and adapters by name."""
    header = ' -H "Authorization: Bearer $TSLLM_API_KEY"' * has_key
    tasks = {name: card["task"] for name, card in cards.items() if "parent" not in card}
    calls = [
        f"curl {shlex.quote(f'{url}/predictions/{name}')}{header} {_SAMPLE_BODIES[task]}"
        for name, task in list(tasks.items())[:_MOST_SAMPLES]
    ]
    if has_admin:
        calls.append(f'curl {shlex.quote(f"{url}/models")} -H "Authorization: Bearer $TSLLM_ADMIN_KEY"')
    calls = calls or [f"curl {shlex.quote(f'{url}/v1/models')}{header}"]
    names = [name for name, card in cards.items() if card["task"] != "predict"]
    which = f"the model {' or '.join(names)}" if len(names) <= _MOST_SAMPLES else "any model of /v1/models"
    chats = "generate" in tasks.values()
    return (
        f"\nReady. {f'Open {url} to chat, or try' if chats else 'Try'}:\n\n"
        + "".join(f"  {call}\n" for call in calls)
        + "\n"
        + f"OpenAI clients take the base URL {url}/v1 and {which}.\n" * bool(names)
        + f"Anthropic clients take the base URL {url}.\n" * chats
        + "Ctrl-C stops the server."
    )
