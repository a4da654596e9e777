"""Commands run in the tests' own process, which saves the seconds that a new one takes to import torch."""

import contextlib
import io
import logging
import os
import tempfile
from subprocess import CompletedProcess
from unittest import mock

from model_archiver import ModelArchiver, ModelArchiverConfig

from tsllm.cli import main


def run_tsllm(*arguments, cwd=".", env=None):
    """`env` adds variables. What a command sets for its whole process is left as it was."""
    out, err, logger = io.StringIO(), io.StringIO(), logging.getLogger("tsllm")
    with contextlib.ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        for name in ("signal.signal", "gc.set_threshold", "gc.freeze"):
            stack.enter_context(mock.patch(name))
        stack.enter_context(mock.patch.dict(os.environ, env or {}))
        stack.enter_context(contextlib.chdir(cwd))
        stack.enter_context(contextlib.redirect_stdout(out))
        stack.enter_context(contextlib.redirect_stderr(err))
        try:
            main([str(each) for each in arguments])
        except SystemExit as end:
            status = end.code
    if isinstance(status, str):
        print(status, file=err)
        status = 1
    return CompletedProcess(arguments, int(status or 0), out.getvalue(), err.getvalue())


def run_archiver(store, name, handler, form="zip-store", version="1.0", **options):
    """torch-model-archiver. Returns the archive's path."""
    store.mkdir(exist_ok=True)
    options = {key: str(value) for key, value in options.items()}
    config = ModelArchiverConfig(name, str(handler), version, export_path=str(store), archive_format=form, **options)
    with tempfile.TemporaryDirectory() as scratch, mock.patch("tempfile.tempdir", scratch):
        ModelArchiver.generate_model_archive(config)
    return store / (name + {"tgz": ".tar.gz", "no-archive": ""}.get(form, ".mar"))
