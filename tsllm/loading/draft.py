"""A draft model or an assistant: where it comes from, whether it suits, and what memory it takes."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.hub.sources import fetch_weights, find_checkpoint
from tsllm.checkpoints.quantization import stored_quantization
from tsllm.checkpoints.quantized.schemes import published_scheme
from tsllm.errors import ModelError, SettingsError, shown
from tsllm.loading.components import StepLimits
from tsllm.loading.kv_format import described_kv_format
from tsllm.loading.selection import why_not_native
from tsllm.models.assistant import describe_assistant, is_assistant
from tsllm.models.description import Description
from tsllm.models.weights import DescribedWeights
from tsllm.runners.base import CacheSizes, Footprint
from tsllm.runners.cpu.footprint import footprint, prediction_head_bytes
from tsllm.scheduling.cache_specs import FULL, RecurrentSpec
from tsllm.settings import Settings
from tsllm.text.tokenizer.auto_tokenizer import load_tokenizer
from tsllm.text.tokenizer.tokenizer import Tokenizer

DRAFT_FOLDER = "draft"  # within an archive's model folder
_STATES_PER_SEQUENCE = 3  # its own, and some saved


@dataclass(frozen=True)
class Draft:
    """A small model that proposes draft tokens for a larger one. Its weights are not read yet."""

    checkpoint: Checkpoint
    weights: DescribedWeights
    tokenizer: Tokenizer | None  # None for an assistant, and for an archive's draft, which its build has checked

    def limits(self, settings: Settings, threads: int) -> StepLimits:
        """Streams wait for each of its steps, and it drafts for few of them at once."""
        tokens = StepLimits.of(settings, threads).tokens_beside_streams
        sequences = min(tokens, settings.max_num_seqs, (settings.num_speculative_tokens + 1) // 2)
        return StepLimits(sequences, tokens, tokens, sequences)

    def footprint(self, settings: Settings, threads: int) -> Footprint:
        step = self.limits(settings, threads).on_threads(threads)
        return footprint(self.weights, described_kv_format(settings, self.weights), step)

    def caches(self, settings: Settings, threads: int, blocks: int) -> CacheSizes:
        """Its cache groups, beside a model that has so many blocks."""
        size, sequences = self.footprint(settings, threads), self.limits(settings, threads).sequences
        caches = CacheSizes({FULL: blocks})
        for spec in size.groups[1:]:
            each = _STATES_PER_SEQUENCE if isinstance(spec, RecurrentSpec) else spec.blocks_held(sys.maxsize)
            caches[spec.name] = sequences * each
        return caches

    def added_to(self, size: Footprint, settings: Settings, threads: int) -> Footprint:
        """The footprint of both models. Each of the larger one's blocks stands for one of the draft's too."""
        own = self.footprint(settings, threads)
        fixed_caches = own.bytes_of(self.caches(settings, threads, 0))
        return replace(
            size.with_block_bytes(size.block_bytes + own.block_bytes),
            weight_bytes=size.weight_bytes + own.weight_bytes,
            working_bytes=size.working_bytes + own.working_bytes + fixed_caches,
        )


class Assistant(Draft):
    """A prediction head that comes in a checkpoint of its own. It has no caches."""

    def added_to(self, size: Footprint, settings: Settings, threads: int) -> Footprint:
        working = prediction_head_bytes(self.weights.description, StepLimits.of(settings, threads).on_threads(threads))
        weight_bytes = size.weight_bytes + self.weights.nbytes
        return replace(size, weight_bytes=weight_bytes, working_bytes=size.working_bytes + working)


def open_draft(target: Checkpoint, model: Description, tokenizer: Tokenizer | None, settings: Settings) -> Draft | None:
    """The draft that the settings ask for, if any. One that does not suit is refused before it is downloaded."""
    if settings.speculation != "draft":
        return None
    if not (name := settings.speculative_model):
        if not (target.folder / DRAFT_FOLDER).is_dir():
            raise SettingsError("speculation is draft, and there is no draft model. Name one with --draft MODEL.")
        return _opened(Checkpoint(target.folder / DRAFT_FOLDER, has_final_tokenizer=True), None, model)

    checkpoint, own_tokenizer = find_checkpoint(name, download_weights=False), None
    published_scheme(checkpoint.config)
    if is_assistant(checkpoint.config):
        describe_assistant(checkpoint.config, model)
    elif reason := why_not_native(checkpoint, Settings()):
        raise ModelError(f"{name} cannot be a draft, which needs the native runner: {reason}.")
    elif tokenizer:
        _check_vocabulary(name, own_tokenizer := load_tokenizer(checkpoint), tokenizer)
    if not Path(name).expanduser().exists():
        fetch_weights(name, checkpoint)
    draft = _opened(checkpoint, own_tokenizer, model)
    if not tokenizer and draft.weights.vocab_size != model.vocab:
        raise _other_vocabulary(name, f"it has {draft.weights.vocab_size} tokens, and the model {model.vocab}")
    return draft


def _opened(checkpoint: Checkpoint, tokenizer: Tokenizer | None, model: Description) -> Draft:
    quantization = None if checkpoint.scheme or stored_quantization(checkpoint.config) else "int8"
    if not is_assistant(checkpoint.config):
        return Draft(checkpoint, DescribedWeights(checkpoint, quantization), tokenizer)
    description = describe_assistant(checkpoint.config, model)
    return Assistant(checkpoint, DescribedWeights(checkpoint, quantization, description=description), None)


def _check_vocabulary(name: str, draft: Tokenizer, target: Tokenizer) -> None:
    """Added tokens may differ, as they do between a base model and its tuned ones."""
    added = {*draft.added_ids.values(), *target.added_ids.values()}
    theirs, ours = (
        {i: token for token, i in each.backend.get_vocab().items() if i not in added} for each in (draft, target)
    )
    if len(theirs) != len(ours):
        raise _other_vocabulary(name, f"it has {len(theirs)} ordinary tokens, and the model {len(ours)}")
    if differing := [i for i, token in ours.items() if theirs.get(i) != token]:
        i = min(differing)
        raise _other_vocabulary(name, f"its token {i} is {shown(theirs.get(i))}, and the model's {shown(ours[i])}")


def _other_vocabulary(name: str, difference: str) -> ModelError:
    return ModelError(f"The draft {name} has another vocabulary: {difference}. Take a small model of the same family.")
