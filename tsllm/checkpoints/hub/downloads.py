"""Files from the Hugging Face hub, or from its cache on this disk."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tsllm.errors import ModelError, shown

# A model loads without these, and then gives other results. The lack of any other file is noticed at load.
_DECISIVE_FILES = (
    *("config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja", "hf_quant_config.json"),
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json", "[0-9]_*/config.json"),
)


def download(hub_id: str, patterns: Sequence[str], revision: str | None) -> Path:
    """The folder in the hub's cache that then holds the files that match, all of one commit.

    With HF_HUB_OFFLINE=1 the library refuses a cached copy that lacks a file which is asked for. transformers leaves
    out some, such as the licence, so only the decisive ones are asked for then.
    """
    import huggingface_hub as hub

    asked = [each for each in patterns if each in _DECISIVE_FILES or not hub.is_offline_mode()]
    with _explained(hub_id, revision):
        return Path(hub.snapshot_download(hub_id, revision=revision, allow_patterns=asked))


def file_names(hub_id: str, revision: str | None) -> list[str]:
    """The repository's files. With HF_HUB_OFFLINE=1, those that are cached."""
    import huggingface_hub as hub

    if hub.is_offline_mode():
        folder = download(hub_id, [], revision)
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
    with _explained(hub_id, revision):
        return hub.list_repo_files(hub_id, revision=revision)


def remote_file(hub_id: str, name: str) -> tuple[int, Callable[[int, int], bytes]]:
    """Its size, and a function that downloads the bytes from a start to a stop."""
    import huggingface_hub as hub

    files, path = hub.HfFileSystem(), f"{hub_id}/{name}"

    def read(start: int, stop: int) -> bytes:
        with _explained(hub_id, None), files.open(path, "rb", cache_type="none") as file:
            file.seek(start)
            return bytes(file.read(stop - start))

    with _explained(hub_id, None):
        return files.size(path), read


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
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        reason = str(error).strip().partition("\n")[0]
        at = f" at revision {shown(revision)}" if revision else ""
        raise ModelError(
            f"There is no folder {hub_id}, and the hub did not give a model of that name{at} ({reason}). "
            "Check the name and the network. For a private model, run `hf auth login`; to use only what is cached, "
            "set HF_HUB_OFFLINE=1."
        ) from None
