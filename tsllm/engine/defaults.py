"""What a model's generation config says about requests that leave an option out."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tsllm.checkpoints.folder import Checkpoint
from tsllm.errors import RequestError, SettingsError, shown
from tsllm.sampling.params import SamplingParams
from tsllm.text.tokenizer import Tokenizer

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_OVERRIDABLE = (*_SAMPLING, "do_sample", "eos_token_id")


@dataclass(frozen=True)
class Defaults:
    sampling: Mapping[str, Any]
    eos_token_ids: frozenset[int]
    samples: bool  # whether the config asks for sampling; transformers is greedy where it does not

    @classmethod
    def read(
        cls, checkpoint: Checkpoint, tokenizer: Tokenizer | None, override: Mapping[str, Any] | None, vocab_size: int
    ) -> "Defaults":
        override = override or {}
        if unknown := [key for key in override if key not in _OVERRIDABLE]:
            raise SettingsError(f"override_generation_config takes {', '.join(_OVERRIDABLE)}, not {shown(unknown[0])}.")
        config = checkpoint.generation_config | ({"do_sample": True} if "temperature" in override else {})
        config |= override
        sampling: dict[str, Any] = {key: config[key] for key in _SAMPLING if config.get(key) is not None}
        if config.get("do_sample") is False:
            sampling["temperature"] = 0
        try:
            SamplingParams(**sampling)
        except RequestError as error:
            raise SettingsError(f"In the generation config, {error} Set it in override_generation_config.") from None

        model = (checkpoint.config.get("text_config") or {}) | {
            k: v for k, v in checkpoint.config.items() if v is not None
        }
        eos = config.get("eos_token_id", model.get("eos_token_id"))
        ids = list(eos) if isinstance(eos, list) else [eos]
        # Chat models' turns often end on the tokenizer's token, which their configs may leave out.
        if tokenizer and "eos_token_id" not in override:
            ids.append(tokenizer.named_id("eos_token"))
        eos_token_ids = frozenset(i for i in ids if isinstance(i, int) and 0 <= i < vocab_size)
        return cls(sampling, eos_token_ids, bool(config.get("do_sample") or sampling.get("temperature")))

    def fill(self, params: SamplingParams) -> SamplingParams:
        missing = {key: value for key, value in self.sampling.items() if getattr(params, key) is None}
        return replace(params, **missing) if missing else params
