"""`tsllm serve --lora`: adapters that are laid over an archive, and checked before a worker starts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tsllm.archive.reader import Archive
from tsllm.checkpoints.hub.sources import find_adapter
from tsllm.errors import SettingsError
from tsllm.loading import loras
from tsllm.loading.selection import open_weights
from tsllm.settings import Settings


def model_for_loras(archives: Sequence[Archive]) -> str:
    """The name of the only model, or else of the only one that generates."""
    candidates = [each for each in archives if len(archives) == 1 or each.manifest.task == "generate"]
    if len(candidates) != 1:
        raise SettingsError("--lora cannot tell which model it is for. Give it to `tsllm build` for that model.")
    return candidates[0].name


def with_loras(archive: Archive, given: Mapping[str, str]) -> Archive:
    """The archive with these adapters in its settings, as folders on this host."""
    if not archive.is_stock and f"{loras.__name__.replace('.', '/')}.py" not in archive.files.sizes:
        raise SettingsError(f"{archive.path} has an engine from before --lora. Build it again.")
    settings = replace(Settings.parse(archive.settings, {"lora_modules": given}), trust_remote_code=False)
    has_copies = False  # of the model's tensors, which only its real weights can be compared with
    for name, place in given.items():
        with loras.naming_lora(name):
            has_copies |= bool(find_adapter(str(place)).whole)
    with archive.checkpoint(weights=has_copies) as checkpoint:
        weights = open_weights(checkpoint, settings)
        opened = loras.open_loras(checkpoint, weights, settings, archive.manifest.source, only_given=True)
    folders = {lora.name: str(lora.adapter.folder.absolute()) for lora in opened}
    return archive.served_as(archive.name, {"lora_modules": folders})
