"""Whether a host can run an archive. The worker runs these before it loads weights, and so does the doctor."""

import hashlib
import importlib.metadata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from tsllm.archive.layout import MANIFEST, MODEL_FOLDER
from tsllm.archive.manifest import Manifest, known_prompt
from tsllm.errors import shown
from tsllm.loading.estimate import full_length_bytes, worker_bytes
from tsllm.loading.ledger import unreserved_memory
from tsllm.loading.memory import model_length
from tsllm.platform.host import usable_cores, usable_threads
from tsllm.runners.base import Footprint
from tsllm.settings import Settings
from tsllm.text.templates.chat_template import ChatTemplate
from tsllm.text.tokenizer.tokenizer import Tokenizer
from tsllm.utils.findings import Finding
from tsllm.utils.sizes import format_size

COPY_AGAIN = "Copy or build the archive again; `tsllm verify` checks all of it."


def check_packages(requirements: Iterable[str]) -> Iterator[Finding]:
    wrong = False
    for text in requirements:
        try:
            requirement = Requirement(text)
            version = importlib.metadata.version(requirement.name)
            if requirement.specifier.contains(version, prereleases=True):
                continue
        except InvalidRequirement:
            yield Finding("packages", "error", f"{shown(text)} is not a requirement.", COPY_AGAIN)
            return
        except importlib.metadata.PackageNotFoundError:
            version = "none"
        wrong, needed = True, f"{requirement.name}{requirement.specifier}"
        fix = f"Run `pip install '{needed}'` beside TorchServe."
        yield Finding("packages", "error", f"The archive needs {needed}, and {version} is installed.", fix)
    if not wrong:
        yield Finding("packages", "ok", "Every package that a worker needs is installed.")


def check_model_files(manifest: Manifest, size_of: Callable[[str], int | None]) -> Iterator[Finding]:
    """Check the files by size, which takes no time. Hashes are for `tsllm verify`."""
    expected = {name: entry["size"] for name, entry in manifest.files.items() if name.startswith(f"{MODEL_FOLDER}/")}
    wrong = {name: found for name, size in expected.items() if (found := size_of(name)) != size}
    for name, found in wrong.items():
        state = "is missing" if found is None else f"has {found} bytes, not {expected[name]}"
        yield Finding("files", "error", f"{shown(name)} {state}.", COPY_AGAIN)
    if not wrong:
        yield Finding("files", "ok", f"The model's {len(expected)} files are present and whole.")


def check_unaltered(manifest: Manifest, folder: Path) -> Iterator[Finding]:
    """Hash those of the model's files that were written after the manifest, which a build writes last.

    That finds weights of the same size that were copied over a folder's, or over a file that one of them is a link to.
    """
    recorded = {name: entry for name, entry in manifest.files.items() if name.startswith(f"{MODEL_FOLDER}/")}
    for name, entry in recorded.items():
        if not (path := folder / name).is_file() or (found := path.stat()).st_size != entry["size"]:
            continue  # check_model_files tells of that
        built = (folder / MANIFEST).stat()
        if found.st_mtime_ns > built.st_mtime_ns or found.st_ctime_ns > built.st_ctime_ns:
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != entry.get("sha256"):
                    yield Finding("files", "error", f"{shown(name)} has changed since the build.", COPY_AGAIN)


def check_known_prompt(manifest: Manifest, folder: Path, tokenizer: Tokenizer | None = None) -> Iterator[Finding]:
    tokenizer, recorded = tokenizer or Tokenizer(folder), manifest.known_prompt
    template = ChatTemplate(folder, tokenizer, manifest.settings.get("chat_template"))
    if (ids := known_prompt(tokenizer, template, recorded["text"])["ids"]) == recorded["ids"]:
        yield Finding("tokenizer", "ok", "The tokenizer and the chat template give the recorded ids.")
        return
    at = next((i for i, pair in enumerate(zip(ids, recorded["ids"], strict=False)) if pair[0] != pair[1]), len(ids))
    yield Finding(
        "tokenizer",
        "error",
        f"A known prompt gives other token ids than at build time, from position {at}, so answers would be wrong.",
        "Run `tsllm verify`. If the archive is whole, tokenizers or transformers has changed: build it again here.",
    )


def check_memory(size: Footprint, settings: Settings, replicas: int, others: int = 0) -> Iterator[Finding]:
    """`others` is the memory that models need which are to load beside this one."""
    available, length = max(0, unreserved_memory() - others), model_length(settings, size.max_positions)
    full, least = replicas * full_length_bytes(size, settings), replicas * worker_bytes(size, 1)
    if settings.kv_cache_memory_bytes:
        full = least = replicas * (worker_bytes(size, 0) + settings.kv_cache_memory_bytes)
    who = "A worker needs" if replicas == 1 else f"{replicas} replicas need"
    cache = "kv_cache_memory_bytes" if settings.kv_cache_memory_bytes else f"one request of {length} tokens"
    beside = " beside the other models" if others else ""
    message = f"{who} {format_size(full)} with {cache}, and {format_size(available)} is available{beside}."
    fix = "Quantize the model, lower max_model_len, kv_cache_memory_bytes or the replicas, or give more memory."
    if full <= available:
        yield Finding("memory", "ok", message)
    elif least <= available and not settings.max_model_len:
        yield Finding("memory", "warning", f"{message} The context will be shorter.", fix)
    else:
        yield Finding("memory", "error", message, fix)


def check_threads(settings: Settings, replicas: int = 1) -> Iterator[Finding]:
    cores, workers = usable_cores(), replicas * settings.tensor_parallel_size
    each = settings.num_threads or max(
        1, (usable_threads() if settings.tensor_parallel_size == 1 else cores) // workers
    )
    message = f"{each * workers} threads will share the {cores} cores that the CPU quota and affinity allow."
    if each * workers > cores:
        yield Finding(
            "threads", "warning", message, "Lower num_threads, OMP_NUM_THREADS or the replicas, or give more cores."
        )
    else:
        yield Finding("threads", "ok", message)
