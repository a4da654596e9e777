"""Builds an archive from a model."""

import hashlib
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import tsllm
from tsllm.archive import contents, layout
from tsllm.archive.engine import engine_digest, engine_entries
from tsllm.archive.extras import extra_entries
from tsllm.archive.files import is_archive
from tsllm.archive.handler_check import check_handler
from tsllm.archive.manifest import Manifest
from tsllm.archive.memory import stored_footprint
from tsllm.archive.model_check import check_model, checked_tokenizer
from tsllm.archive.rebuild import Rebuild
from tsllm.archive.recipe import Recipe, default_name
from tsllm.archive.writer import Entry, Hashes, Progress, write_archive
from tsllm.calibration.samples import OWN_TEXT, read_samples
from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.hub.sources import fetch_weights, find_adapter, revision_of
from tsllm.checkpoints.tasks import may_also_generate, task_of
from tsllm.errors import ModelError, SettingsError, TsllmError
from tsllm.loading.backends.base import Backend
from tsllm.loading.draft import DRAFT_FOLDER
from tsllm.loading.selection import fetch_checkpoint
from tsllm.settings import Settings
from tsllm.text.templates.template_files import template_source
from tsllm.text.tokenizer.tokenizer import Tokenizer

__all__ = ["Build", "Recipe", "default_name"]


class Build:
    """Making one fetches the model and checks all that can be checked without reading weights."""

    def __init__(self, recipe: Recipe, announce: Callable[[Checkpoint, Settings], None] | None = None) -> None:
        """`announce` sees the configuration before the weights are downloaded."""
        layout.check_name_and_version(recipe.name, recipe.version)
        if is_archive(recipe.model):
            raise ModelError(f"{recipe.model} is an archive already. Give a hub id or a model folder.")
        module, handler_files = contents.handler_entries(recipe.handler)
        if recipe.name in (recipe.settings.lora_modules or ()):
            raise SettingsError(f"The model and one of its adapters are both named {recipe.name}.")
        own_files = [*handler_files, *extra_entries(recipe.extra_files)]
        settings = recipe.settings
        if settings.chat_template:  # a path means nothing on the serving host
            settings = replace(settings, chat_template=template_source(settings.chat_template))
        if recipe.handler == "classifier":
            settings.check_for_classifier()

        self.recipe = recipe
        adapter = find_adapter(recipe.adapter) if recipe.adapter else None
        self.checkpoint = fetch_checkpoint(recipe.model, settings, recipe.revision, download_weights=False)
        if _is_for_generation(recipe.handler, handler_files) and may_also_generate(self.checkpoint, settings):
            settings = replace(settings, task="generate")
        module = _suited_handler(module, recipe.handler, task_of(self.checkpoint, settings))
        tokenizer = checked_tokenizer(self.checkpoint, settings, trust_remote_code=settings.trust_remote_code)
        if announce:
            announce(self.checkpoint, settings)
        if not Path(recipe.model).expanduser().exists():
            fetch_weights(recipe.model, self.checkpoint)
        if adapter:
            adapter.add_biases_to(self.checkpoint)
        self._backend, self._additions, prompt, self.findings = check_model(
            self.checkpoint, settings, tokenizer, adapter, keeps_fp8=recipe.keeps_fp8
        )
        self.weights = self._backend.weights
        draft = self._draft = self._backend.open_draft(tokenizer)
        draft_source = settings.speculative_model and _public_name(settings.speculative_model)
        draft_revision = revision_of(draft.checkpoint) if draft else None
        # The draft, the adapters and the vision tower travel in the archive.
        settings = self._settings = replace(settings, speculative_model=None, lora_modules=None, mmproj=None)
        self._tokenizer = tokenizer
        self._samples = _calibration_samples(recipe, self._backend, tokenizer, prompt["ids"])
        for entry in handler_files:
            self.findings += check_handler(b"".join(entry.chunks()))

        engine, config = engine_entries(), self.checkpoint.config
        loras = contents.lora_entries(self._additions.loras)
        requirements = [*layout.REQUIREMENTS, *(layout.IMAGE_REQUIREMENTS if self._additions.vision else ())]
        inputs = [*own_files, *loras, *(Entry.of_file(path.name, path) for path in (adapter.files if adapter else ()))]
        source = _public_name(recipe.model)
        choices = source, module, recipe.version, settings.changed(), [entry.name for entry in inputs]
        later_choices: tuple[object, ...] = (
            (draft_source, recipe.calibration and self._samples) if draft or recipe.calibration else ()
        )
        later_choices += (self.checkpoint.mmproj,) * bool(self.checkpoint.mmproj)
        self._manifest = Manifest(
            format_version=layout.FORMAT_VERSION,
            tsllm_version=tsllm.__version__,
            source=source,
            revision=None if Path(recipe.model).expanduser().exists() else revision_of(self.checkpoint),
            adapter=recipe.adapter and _public_name(recipe.adapter),
            architecture=str((config.get("architectures") or [config["model_type"]])[0]),
            weights=self.weights.layer_format,
            handler=module,
            settings=settings.changed(),
            requirements=requirements,
            known_prompt=prompt,
            memory=self._memory(),
            recipe=_fingerprint((*choices, *later_choices), inputs),
            engine="",  # known once the files are written
            files={},
            task=self.weights.task,
            draft_revision=draft_revision,
        )
        metadata = contents.metadata_entries(recipe.name, recipe.version, settings, requirements)
        self._other_entries = [*metadata, *own_files, *engine, *loras]
        self.entries = [*self._other_entries, *self._model_entries()]
        self._rebuild: Rebuild | None = None

    def _memory(self) -> dict[str, int]:
        return stored_footprint(self._backend.estimate(self._additions, self._draft))

    def _model_entries(self) -> list[Entry]:
        tower = self._additions.vision.tower.weights if self._additions.vision else []
        merged, code = bool(self.recipe.adapter), self._settings.trust_remote_code
        entries = contents.model_entries(
            self.checkpoint, self.weights, self._tokenizer, merged=merged, code=code, tower=tower
        )
        if draft := self._draft:
            tokenizer, place = draft.tokenizer or self._tokenizer, f"{layout.MODEL_FOLDER}/{DRAFT_FOLDER}"
            entries += contents.model_entries(
                draft.checkpoint, draft.weights, tokenizer, merged=False, code=False, place=place
            )
        return entries

    @property
    def layers_to_calibrate(self) -> int:
        weights = self._backend.calibratable
        return len(weights.description.layers) if weights and self._samples else 0

    def calibrate(self, progress: Callable[[], None] = lambda: None) -> None:
        """Fit int4 weights to their text, if that is still to do. It changes `entries`. Each layer reports progress."""
        if not (self._samples and (weights := self._backend.calibratable)):
            return
        from tsllm.calibration.passes import calibrate  # imports torch

        try:
            self.recipe.target.parent.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryFile(dir=self.recipe.target.parent)  # noqa: SIM115 - the entries read it
            weakref.finalize(self, scratch.close)
            weights.replace_weights(calibrate(weights, self._samples, scratch, progress))
        except OSError as error:
            raise TsllmError(f"Cannot write {self.recipe.target}: {error}.") from None
        self._samples = []
        self.entries = [*self._other_entries, *self._model_entries()]
        self._manifest = replace(self._manifest, memory=self._memory())

    def is_current(self) -> bool:
        """Whether the target has the model that this build would write."""
        return Rebuild(self.recipe, self._manifest).has_same_model

    def is_rebuild(self) -> bool:
        """Whether the target was built with the same options."""
        return Rebuild(self.recipe, self._manifest).has_same_options

    def claim_target(self, *, force: bool) -> None:
        """For `tsllm serve`. This or `write` raises if the target is not an earlier build of the same model."""
        self._rebuild = Rebuild(self.recipe, self._manifest)
        self._manifest = replace(self._manifest, origin=self._rebuild.origin)
        if force:
            self.recipe.check_target(force=True)
        else:
            self._rebuild.check_replaceable()

    def write(self, progress: Progress = lambda entry, size: None) -> Path:
        def manifest(hashes: Hashes) -> Entry:
            if self._rebuild:
                self._rebuild.check_files(hashes)
            whole = replace(self._manifest, files=hashes, engine=engine_digest(hashes))
            return Entry.of_text(layout.MANIFEST, whole.to_json())

        self.calibrate()
        write_archive(self.recipe.target, self.entries, progress, zipped=self.recipe.zipped, last=manifest)
        return self.recipe.target


def _is_for_generation(handler: str, files: list[Entry]) -> bool:
    """The classifier is, and so is a user's own handler unless it names EmbeddingHandler."""
    return handler == "classifier" or any(b"EmbeddingHandler" not in b"".join(each.chunks()) for each in files)


def _suited_handler(module: str, asked: str, task: str) -> str:
    """The default handler follows the model's task."""
    if asked == ("embedding" if task == "generate" else "classifier"):
        wanted = "embed" if task == "generate" else "generate"
        raise SettingsError(f"--handler {asked} is not for a model whose task is {task}. Add --set task={wanted}.")
    return contents.handler_entries("embedding")[0] if asked == "text" and task != "generate" else module


def _calibration_samples(recipe: Recipe, backend: Backend, tokenizer: Tokenizer, chat: list[int]) -> list[list[int]]:
    """No samples where the weights are only rounded to their nearest levels, or are not rounded to int4 at all."""
    if recipe.calibration == "none":
        return []
    weights = backend.weights
    if weights.quantization != "int4" or weights.stored_quantization or weights.scheme:
        obstacle = "unquantized weights that --quantize int4 rounds"
    elif not backend.calibratable:
        obstacle = "generating models that the native runner takes"
    else:
        text = Path(recipe.calibration).expanduser() if recipe.calibration else OWN_TEXT
        samples = read_samples(text, tokenizer, chat, weights.max_positions)
        return [[token % weights.vocab_size for token in sample] for sample in samples]  # a tokenizer may have more
    if recipe.calibration:
        raise SettingsError(f"--calibration is only for {obstacle}.")
    return []


def _public_name(source: str) -> str:
    """A hub id, or only the last part of a path."""
    return default_name(source) if Path(source).expanduser().exists() else source


def _fingerprint(identity: object, code: list[Entry]) -> str:
    digest = hashlib.sha256(repr(identity).encode())
    for entry in code:
        for chunk in entry.chunks():
            digest.update(chunk)
    return digest.hexdigest()
