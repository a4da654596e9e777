"""Runs every check that applies, and lets none hide another."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from tsllm.archive import layout, overrides
from tsllm.archive.checks import (
    COPY_AGAIN,
    check_known_prompt,
    check_memory,
    check_model_files,
    check_packages,
    check_threads,
    check_unaltered,
)
from tsllm.archive.engine_check import check_engine
from tsllm.archive.files import is_archive
from tsllm.archive.handler_check import check_handler
from tsllm.archive.handler_imports import check_imports
from tsllm.archive.model_check import check_model, checked_tokenizer
from tsllm.archive.ordinary import OrdinaryArchive, open_archive
from tsllm.archive.reader import Archive
from tsllm.archive.recipe import default_name
from tsllm.archive.stock import new_handler
from tsllm.checkpoints.folder import MAX_SIZE, VOCABULARY_FILES, Checkpoint
from tsllm.checkpoints.hub.sources import hub_gguf
from tsllm.checkpoints.tasks import task_of
from tsllm.doctor import host, properties
from tsllm.doctor.ordinary import check_ordinary
from tsllm.engine.defaults import Defaults
from tsllm.errors import TsllmError
from tsllm.loading.forecast import Forecast, forecast
from tsllm.loading.selection import fetch_checkpoint
from tsllm.runners.base import Footprint
from tsllm.settings import Settings
from tsllm.text.templates.chat_format import ChatFormat
from tsllm.text.tokenizer.auto_tokenizer import load_tokenizer
from tsllm.torchserve.config import ServerConfig
from tsllm.utils.findings import Finding


def _guarded(check: str, fix: str, run: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    try:
        yield from run()
    except (TsllmError, OSError) as error:
        yield Finding(check, "error", str(error), fix)


class Examination:
    """`given` reads the settings of the command line, which may fail like any other check."""

    def __init__(self, model: str | None, given: Callable[[], Mapping[str, Any]], replicas: int) -> None:
        self._model, self._given, self._replicas = model, given, replicas
        self._archive: Archive | None = None
        self._ordinary: OrdinaryArchive | None = None
        self._settings = Settings()
        self._size: Footprint | None = None
        self._has_ranks_on_gpus = False
        self.forecast: Forecast | None = None  # once the findings have come as far as a model's configuration

    def findings(self) -> Iterator[Finding]:
        logging.getLogger("tsllm").setLevel(logging.ERROR)  # what a load would log is a finding here
        yield from _guarded("archive", COPY_AGAIN, self._open)
        if ordinary := self._ordinary:
            yield from host.check_java()
            yield from _guarded("files", "Make the archive again.", lambda: check_ordinary(ordinary))
            return
        yield from _guarded("settings", "Correct the setting; docs/settings.md lists them all.", self._read_settings)
        with ThreadPoolExecutor(1) as pool:  # the probe takes seconds
            probe = pool.submit(host.probe_gpu, self._settings)
            yield from host.check_java()
            yield from check_packages(self._archive.manifest.requirements if self._archive else layout.REQUIREMENTS)
            self._has_ranks_on_gpus = self._settings.tensor_parallel_size > 1 and bool(probe.result()[0])
            if self._archive:
                yield from _guarded("files", COPY_AGAIN, self._examine_archive)
            elif self._model and not is_archive(self._model):
                yield from _guarded("model", "Mend that, or choose another model.", self._examine_model)
            gpu, findings = probe.result()
        yield from findings
        if size := self._size:
            if gpu:
                share = self._settings.gpu_memory_utilization / math.ceil(self._replicas / gpu.count)
                yield from host.check_gpu_memory(gpu, size, replace(self._settings, gpu_memory_utilization=share))
            else:
                memory = check_memory(size, self._settings, self._replicas)
                yield from _guarded("memory", "Lower max_model_len.", lambda: memory)
        yield from _guarded("threads", "Correct it or unset it.", lambda: check_threads(self._settings, self._replicas))

    def _open(self) -> Iterator[Finding]:
        if not self._model or not is_archive(self._model):
            return
        if isinstance(archive := open_archive(self._model), OrdinaryArchive):
            self._ordinary = archive
            yield Finding("archive", "ok", f"An ordinary TorchServe archive: {archive.name} {archive.version}.")
            return
        self._archive, self._size = archive, archive.manifest.footprint
        version = f"Format version {archive.manifest.format_version}"
        form = "torch-model-archiver's format" if archive.is_stock else version
        yield Finding("archive", "ok", f"{form} can be read.")
        yield check_engine(archive)

    def _read_settings(self) -> Iterator[Finding]:
        """As `tsllm serve` would lay them over each other."""
        given = self._given()
        name = self._archive.name if self._archive else default_name(self._model or "llm")
        stored = self._archive.settings if self._archive else overrides.merged({}, given)
        self._settings = overrides.applied(stored, {**overrides.from_environment(name, in_worker=False), **given})
        yield Finding("settings", "ok", "Every setting is known and well typed.")

    def _examine_archive(self) -> Iterator[Finding]:
        assert self._archive
        if not self._archive.files.zipped:
            yield from check_unaltered(self._archive.manifest, self._archive.path)
        if not self._archive.is_stock:
            yield from check_model_files(self._archive.manifest, self._archive.files.sizes.get)
        files, handler = self._archive.files, self._archive.handler_file
        if handler in files.sizes and not new_handler(files, handler):
            yield from check_handler(files.read(handler))
            yield from check_imports(files, handler)
        yield from host.check_disk(self._archive)
        with self._archive.checkpoint(weights=False) as checkpoint:
            yield from _guarded("runner", "Correct the setting.", lambda: self._archive_runner(checkpoint))
            tokenizer = load_tokenizer(checkpoint)
            yield from check_known_prompt(self._archive.manifest, checkpoint.folder, tokenizer)
            yield from ChatFormat.load(checkpoint.folder, tokenizer, self._settings).findings()
            override, vocab_size = self._settings.override_generation_config, MAX_SIZE
            Defaults.read(checkpoint, tokenizer, override, vocab_size, task_of(checkpoint, self._settings))

    def _archive_runner(self, checkpoint: Checkpoint) -> Iterator[Finding]:
        """Its weights have one format, whose size the manifest has. An archive's own code is not run to find out."""
        if not self._settings.trust_remote_code:
            self.forecast = forecast(checkpoint, self._settings, on_gpu=self._has_ranks_on_gpus, with_memory=False)
            yield self.forecast.runner_finding()

    def _examine_model(self) -> Iterator[Finding]:
        assert self._model
        hollow = _hollow_gguf(self._model)
        checkpoint = hollow or fetch_checkpoint(self._model, self._settings, download_weights=False)
        self.forecast = forecast(checkpoint, self._settings, on_gpu=self._has_ranks_on_gpus)
        yield from self.forecast.findings()
        is_local = Path(self._model).expanduser().exists()
        if not (_has_some_weights(checkpoint) if is_local else _is_downloaded(checkpoint)):
            self._size = self.forecast.footprints[self.forecast.format]
            if not is_local or any((checkpoint.folder / name).exists() for name in VOCABULARY_FILES):
                checked_tokenizer(checkpoint, self._settings)
            lack = "The folder has no weights" if is_local else "The weights are not downloaded"
            message = f"The configuration can be run. {lack}, so they are unchecked, and memory is an estimate."
            fix = (
                "Add the weights and the tokenizer."
                if is_local
                else "Run `tsllm build`, and then the doctor on the archive."
            )
            yield Finding("model", "warning", message, fix)
            return
        tokenizer = checked_tokenizer(checkpoint, self._settings)
        backend, additions, _, findings = check_model(checkpoint, self._settings, tokenizer)
        self._size = backend.estimate(additions, backend.open_draft(tokenizer))
        checked = "The file's header can be run" if hollow else "The shards are whole and match config.json"
        yield Finding("model", "ok", f"{checked}, and the tokenizer can be read.")
        yield from findings


def examine_server(ts_config: Path | None, port: int, *, is_stock: bool) -> Iterator[Finding]:
    """A given file is read as `tsllm serve` reads it. One found in the working folder is stock TorchServe's."""
    if not ts_config and (beside := Path("config.properties")).is_file():
        ts_config, is_stock = beside, True

    def examine_config() -> Iterator[Finding]:
        config = ServerConfig.load(ts_config)
        if ts_config:
            yield from properties.check_file(ts_config, served=None if is_stock else config)
        addresses = config.stock_addresses() if is_stock else config.on_free_ports(port).addresses()
        yield from host.check_ports({"--port": ("127.0.0.1", port)} | addresses)

    yield from _guarded("config", "Correct the file.", examine_config)
    yield from _guarded(
        "paths", "Java reads names in its locale's encoding.", lambda: host.check_paths(is_stock=is_stock)
    )
    if is_stock or not ts_config:
        yield from properties.check_surroundings()


def _hollow_gguf(model: str) -> Checkpoint | None:
    """Without a network nothing is downloaded anyway, and the cached file is examined."""
    if not (found := hub_gguf(model)):
        return None
    from huggingface_hub import is_offline_mode

    from tsllm.doctor.hollow_gguf import HollowGguf

    return None if is_offline_mode() else HollowGguf(*found)


def _is_downloaded(checkpoint: Checkpoint) -> bool:
    return all((checkpoint.folder / name).exists() for name in checkpoint.shard_names())


def _has_some_weights(checkpoint: Checkpoint) -> bool:
    """An index counts, so that a missing shard is an error."""
    return not checkpoint.shard_names() or (checkpoint.folder / checkpoint.weight_file).exists()
