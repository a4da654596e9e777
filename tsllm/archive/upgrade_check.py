"""Whether the installed engine would load an archive. It reads no weights, and runs none of the archive's code."""

from dataclasses import dataclass, field, replace

from tsllm.archive.checks import check_known_prompt
from tsllm.archive.handler_check import check_handler
from tsllm.archive.handler_imports import check_imports
from tsllm.archive.memory import stored_footprint
from tsllm.archive.model_check import check_model
from tsllm.archive.reader import Archive
from tsllm.errors import about
from tsllm.settings import Settings
from tsllm.text.tokenizer.auto_tokenizer import load_tokenizer
from tsllm.utils.findings import enforce


@dataclass
class Loadable:
    notes: list[str] = field(default_factory=list)  # for the user
    memory: dict[str, int] | None = None  # today's estimate, if it could be made
    has_vision: bool = False


def check_loadable(archive: Archive, *, checks_handler: bool = True) -> Loadable:
    """Raises for what would stop a load."""
    with about("Today's engine would not load it"):
        found, stored = Loadable(), Settings.parse(archive.settings)
        if checks_handler and archive.handler_file in archive.files.sizes:
            enforce(check_handler(archive.files.read(archive.handler_file)), found.notes.append)
            enforce(check_imports(archive.files, archive.handler_file))
        # Adapters and a draft that the YAML names by path are on the serving host, and not in the archive.
        settings = replace(stored, trust_remote_code=False, lora_modules=None, speculative_model=None)
        if stored.speculative_model:
            settings = replace(settings, speculation="none")
        if settings.chat_template in archive.files.sizes:  # a worker runs in the archive's folder
            settings = replace(settings, chat_template=archive.read_text(str(settings.chat_template)))
        with archive.checkpoint(weights=False) as checkpoint:
            if stored.trust_remote_code and any(checkpoint.folder.glob("*.py")):
                found.notes.append("Its model was not checked, because that would run the model's own code.")
                return found
            tokenizer = load_tokenizer(checkpoint)
            keeps_fp8 = not archive.is_stock and archive.manifest.weights == "fp8"
            backend, additions, _, _ = check_model(checkpoint, settings, tokenizer, keeps_fp8=keeps_fp8)
            if not archive.is_stock:
                enforce(check_known_prompt(archive.manifest, checkpoint.folder, tokenizer))
                if archive.manifest.handler == "tsllm.handlers.classifier":
                    settings.check_for_classifier()
            found.memory = stored_footprint(backend.estimate(additions, backend.open_draft(tokenizer)))
            found.has_vision = bool(additions.vision)
        return found
