"""Tells a user whether an archive needs `tsllm upgrade`."""

import shlex

import tsllm
from tsllm.archive.engine import engine_state
from tsllm.archive.reader import Archive
from tsllm.archive.stock import new_handler
from tsllm.utils.findings import Finding


def check_engine(archive: Archive) -> Finding:
    installed, upgrade = tsllm.__version__, f"Run `tsllm upgrade {shlex.quote(str(archive.path))}`."
    if archive.is_stock:
        if new_handler(archive.files, archive.handler_file):
            message = f"Its handler is a copy from an earlier tsllm, and tsllm {installed} cannot import that."
            return Finding("engine", "warning", message, upgrade)
        return Finding("engine", "ok", f"It has none of its own, and runs on the installed tsllm {installed}.")
    own = f"tsllm {archive.manifest.tsllm_version}"
    who = "Stock TorchServe runs the archive's engine, and `tsllm serve` the installed one."
    match engine_state(archive.manifest):
        case "current":
            return Finding("engine", "ok", f"{own}, the same as the installed one.")
        case "older":
            return Finding("engine", "warning", f"{own}, which is older than the installed {installed}. {who}", upgrade)
        case "different":
            return Finding("engine", "warning", f"{own}, but another build than the installed one. {who}", upgrade)
        case "newer":
            message = f"{own}, which is newer than the installed {installed}. {who}"
            return Finding("engine", "warning", message, "Install the newer tsllm.")
