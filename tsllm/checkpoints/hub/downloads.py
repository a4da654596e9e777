"""Files from the Hugging Face hub, or from its cache on this disk.

They are asked for by name, as transformers does. `snapshot_download` lists the files of a commit, and some mirrors list
only those of a branch.
"""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from tsllm.errors import ModelError, shown

_AT_ONCE = 8
_DECISIVE_FILES = (
    *("generation_config.json", "tokenizer_config.json", "chat_template.jinja"),
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json", "[0-9]_*/config.json"),
)


def download(hub_id: str, patterns: list[str], revision: str | None) -> Path:
    """The folder that then holds the files that match, all of one commit."""
    from huggingface_hub import hf_hub_download

    names = [name for name in _listed(hub_id, revision) if any(fnmatchcase(name, each) for each in patterns)]
    if not names:
        return _snapshot(hub_id, patterns, revision)
    first, *others = names
    with _explained(hub_id, revision):
        folder = Path(hf_hub_download(hub_id, first, revision=revision)).parents[first.count("/")]
    download_files(hub_id, others, folder.name)
    return folder


def download_files(hub_id: str, names: list[str], commit: str | None, *, is_guess: bool = False) -> None:
    """Those of them that the repository has. From some mirrors a file that is absent looks like a failed connection."""
    from huggingface_hub import errors, hf_hub_download

    def fetch(name: str) -> None:
        with contextlib.suppress(errors.EntryNotFoundError if is_guess else errors.RemoteEntryNotFoundError):
            hf_hub_download(hub_id, name, revision=commit)

    with _explained(hub_id, None), ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(fetch, names))


def file_names(hub_id: str, revision: str | None) -> list[str]:
    if names := _listed(hub_id, revision):
        return names
    folder = _snapshot(hub_id, [], revision)
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]


def _listed(hub_id: str, revision: str | None) -> list[str]:
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(hub_id, revision=revision)
    except Exception:  # the client raises its HTTP library's errors as well as its own
        return []


def _snapshot(hub_id: str, patterns: list[str], revision: str | None) -> Path:
    """For when the hub lists nothing: this says what is wrong, or finds the copy that is cached."""
    from huggingface_hub import snapshot_download

    with _explained(hub_id, revision):
        try:
            return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns))
        except Exception as error:
            # Offline, with a copy that transformers has cached: it never fetches a licence, for one.
            if not (cached := getattr(error, "snapshot_path", None)):
                raise
    _check_cached(hub_id, Path(cached), patterns)
    return Path(cached)


def _check_cached(hub_id: str, folder: Path, patterns: list[str]) -> None:
    """A model loads without some files, and then gives other results."""
    from huggingface_hub import get_cached_repo_tree

    for name in (file.path for file in get_cached_repo_tree(hub_id, revision=folder.name)):
        is_needed = all(any(fnmatchcase(name, each) for each in group) for group in (patterns, _DECISIVE_FILES))
        if is_needed and not (folder / name).exists():
            raise ModelError(
                f"The hub cannot be reached, and the cached copy of {hub_id} lacks {name}, which changes its results. "
                "Run this once with the network."
            )


@contextlib.contextmanager
def _explained(hub_id: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise ModelError(
            f"{hub_id} is gated. Accept its terms at https://huggingface.co/{hub_id}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"{hub_id} has no revision {shown(revision)}. Give a branch, a tag or a commit.") from None
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        at = f" at revision {shown(revision)}" if revision else ""
        raise ModelError(
            f"There is no folder {hub_id}, and the hub did not give a model of that name{at} ({reason}). "
            "Check the name and the network; for a private model, run `hf auth login`."
        ) from None
