"""What loading asks of a backend."""

from abc import ABC, abstractmethod
from dataclasses import replace

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.lora import Adapter
from tsllm.checkpoints.parameters import Weights
from tsllm.checkpoints.pooling.config import PoolingConfig, is_saved_for
from tsllm.checkpoints.tasks import head_of
from tsllm.errors import UnsuitedError
from tsllm.loading.additions import Additions
from tsllm.loading.components import Components, StepLimits
from tsllm.loading.draft import Draft
from tsllm.loading.loras import open_loras
from tsllm.loading.memory import model_length
from tsllm.loading.merging import check_no_adapter_beside, merge_the_rest
from tsllm.loading.pooling import open_pooling_config
from tsllm.loading.vision import Vision, has_tower, open_vision
from tsllm.models.multimodal import VisionConfig
from tsllm.models.weights import DescribedWeights
from tsllm.runners.base import Footprint
from tsllm.settings import Settings
from tsllm.text.tokenizer.tokenizer import Tokenizer
from tsllm.utils.findings import Finding

_ASSUMED_THREADS = 64  # a constant, so that a build's bytes do not depend on the host that makes it


class Backend(ABC):
    """One way to run a checkpoint. Making one matches the weights with their files' headers, and reads none of them."""

    weights: Weights
    calibratable: DescribedWeights | None = None  # the weights, if a build can calibrate them
    has_experts = False  # whose weights make a larger step worth its while
    reads_whole_texts = True  # as an embedder: no step may end inside a text
    has_segments = True  # as a reranker: it tells the two texts of a pair apart

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.checkpoint, self.settings = checkpoint, settings

    @abstractmethod
    def load(self, tokenizer: Tokenizer | None, additions: Additions) -> Components:
        """Plan the memory, and then read the weights into a runner."""

    @abstractmethod
    def open_draft(self, tokenizer: Tokenizer | None) -> Draft | None:
        """The draft model that the settings ask for, if any."""

    @abstractmethod
    def cpu_footprint(self, threads: int) -> Footprint:
        """Of the model alone."""

    @property
    @abstractmethod
    def hidden_size(self) -> int: ...

    @abstractmethod
    def longest_run(self, length: int) -> int:
        """The most tokens that see each other, and that a step therefore may not part."""

    @abstractmethod
    def with_score_head(self, config: PoolingConfig) -> PoolingConfig:
        """A reranker's or a classifier's pooling config, with whatever of its head the runner does not compute."""

    @abstractmethod
    def check_loras(self) -> None:
        """Raises SettingsError if it cannot keep adapters beside the weights."""

    @abstractmethod
    def check_vision(self, config: VisionConfig) -> None:
        """Raises UnsuitedError if it cannot take this kind of model's images."""

    @property
    def native_decoder(self) -> DescribedWeights | None:
        """The weights, if the C++ core runs them."""
        return None

    def step_limits(self, threads: int | None) -> StepLimits:
        """`threads` is None on a GPU."""
        limits = StepLimits.of(self.settings, threads, has_experts=self.has_experts)
        overshoot = self.longest_run(model_length(self.settings, self.weights.max_positions))
        if self.weights.task == "generate":
            return replace(limits, overshoot=overshoot)
        # Nothing streams, and any token's hidden state may be wanted.
        logits = limits.tokens + overshoot
        return replace(limits, tokens_beside_streams=limits.tokens, logits=logits, overshoot=overshoot)

    def estimate(self, additions: Additions, draft: Draft | None = None) -> Footprint:
        """What the model will need on any CPU, from its configuration and its files' headers."""
        threads = self.settings.num_threads or _ASSUMED_THREADS
        size = self.cpu_footprint(threads)
        size = draft.added_to(size, self.settings, threads) if draft else size
        return additions.added_to(size, self.weights, self.settings)

    def open_additions(self, tokenizer: Tokenizer | None, merged: Adapter | None = None) -> Additions:
        """`merged` is the adapter that the weights have merged in."""
        checkpoint, weights, settings = self.checkpoint, self.weights, self.settings
        loras, pooling_config = open_loras(checkpoint, weights, settings), None
        adapters = [*(lora.adapter for lora in loras), *([merged] if merged else ())]
        if not any(adapter.folder.samefile(checkpoint.folder) for adapter in adapters):
            check_no_adapter_beside(checkpoint)
        if loras:
            self.check_loras()
        if weights.task != "generate":
            pooling_config = self._open_pooling(tokenizer, adapters)
            if (head := head_of(checkpoint, settings)) != "embed":
                pooling_config = self.with_score_head(pooling_config)
            if head == "tokens":  # the answer follows the last token, whichever that is
                pooling_config = replace(pooling_config, unscored_token=None)
        vision, why_text_only, warnings = self._open_vision(tokenizer)
        if merged:
            merge_the_rest(merged, weights, vision, why_text_only, settings)
        return Additions(loras, vision, why_text_only, warnings, pooling_config)

    def check_pooling(self, adapter: Adapter, tokenizer: Tokenizer | None) -> None:
        """Raises if sentence-transformers saved the adapter with another pooling config than the model has."""
        if self.weights.task != "generate" and is_saved_for(adapter.folder, self.weights.task):
            self._open_pooling(tokenizer, [adapter])

    def _open_pooling(self, tokenizer: Tokenizer | None, adapters: list[Adapter]) -> PoolingConfig:
        assert tokenizer
        task, hidden = self.weights.task, self.hidden_size
        return open_pooling_config(self.checkpoint, task, hidden, tokenizer, self.settings, adapters)

    def _open_vision(self, tokenizer: Tokenizer | None) -> tuple[Vision | None, str, list[Finding]]:
        checkpoint, task = self.checkpoint, self.weights.task
        try:
            return (
                open_vision(checkpoint, task, tokenizer, self.settings, self.check_vision, self.native_decoder),
                "",
                [],
            )
        except UnsuitedError as error:
            reason = str(error) if self.weights.task == "generate" else f"a model whose task is {task} reads only text"
        if not (has_tower(self.checkpoint) and self.settings.limit_mm_per_prompt):
            return None, reason, []
        message = f"This model will refuse images, because {reason}."
        return None, reason, [Finding("images", "warning", message, "Set limit_mm_per_prompt to 0 if text is enough.")]
