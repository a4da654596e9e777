"""`tsllm serve --lora`: adapters that are laid over an archive, and checked before a worker starts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tsllm.archive.ordinary import AnyArchive
from tsllm.archive.reader import Archive
from tsllm.checkpoints.hub.sources import find_adapter
from tsllm.errors import SettingsError
from tsllm.loading import loras
from tsllm.loading.backends.opening import open_for_build
from tsllm.settings import Settings


def model_for_loras(archives: Sequence[AnyArchive]) -> str:
    """The name of the only model that takes adapters, or else of the only one that generates."""
    ours = [each for each in archives if isinstance(each, Archive)]
    candidates = [each for each in ours if len(ours) == 1 or each.manifest.task == "generate"]
    if len(candidates) != 1:
        raise SettingsError("--lora cannot tell which model it is for. Give it to `tsllm build` for that model.")
    return candidates[0].name


def with_loras(archive: Archive, given: Mapping[str, str]) -> Archive:
    """The archive with these adapters in its settings, as folders on this host."""
    settings = replace(Settings.parse(archive.settings, {"lora_modules": given}), trust_remote_code=False)
    has_copies = False  # of the model's tensors, which only its real weights can be compared with
    for name, place in given.items():
        with loras.naming_lora(name):
            has_copies |= bool(find_adapter(str(place)).whole)
    with archive.checkpoint(weights=has_copies) as checkpoint:
        weights = open_for_build(checkpoint, settings).weights
        opened = loras.open_loras(checkpoint, weights, settings, archive.manifest.source, only_given=True)
    folders = {lora.name: str(lora.adapter.folder.absolute()) for lora in opened}
    return archive.served_as(archive.name, {"lora_modules": folders})
