"""What an architecture makes its config.json from: a file's keys and the shapes of its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tsllm.checkpoints.formats.gguf.keys import MetadataKeys
from tsllm.checkpoints.formats.gguf.rope import rope_parameters
from tsllm.checkpoints.formats.safetensors import Tensor

Json = dict[str, Any]
FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Source:
    """`keys` are the metadata under the architecture's name, without that name."""

    keys: MetadataKeys
    tensors: Mapping[str, Tensor]

    @property
    def layers(self) -> int:
        return int(self.keys["block_count"] - self.keys.get("nextn_predict_layers", 0))

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)

    def each(self, key: str) -> list[Any]:
        """A value that may be given for each layer."""
        value = self.keys[key]
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def one(self, key: str) -> Any:
        """A value that may be given for each layer, and must be the same in all that have one."""
        values = set(filter(None, self.each(key)))
        if len(values) > 1:
            raise self.keys.refusal(key, "and tsllm needs it to be the same in every layer")
        return values.pop() if values else self.each(key)[0]

    def taken(self, **names: str) -> Json:
        """Those of these keys that the file has, under config.json's names."""
        return {name: self.one(key) for name, key in names.items() if key in self.keys}

    def layer_types(self, period: int) -> list[str]:
        """The last of every `period` layers has full attention, unless the file has a pattern of its own."""
        if not self.keys.get("attention.sliding_window"):
            return [FULL] * self.layers
        if not isinstance(pattern := self.keys.get("attention.sliding_window_pattern", period), list):
            pattern = [not pattern or (i + 1) % pattern for i in range(self.layers)]
        return kinds(pattern[: self.layers], SLIDING)

    @property
    def head_dim(self) -> int:
        usual = self.keys["embedding_length"] // max(self.each("attention.head_count"))
        return int(self.keys.get("attention.key_length", usual))

    def rope(self) -> Json:
        options = rope_parameters(self.keys, self.tensors)
        if (rotated := self.keys.get("rope.dimension_count", self.head_dim)) != self.head_dim:
            options["partial_rotary_factor"] = rotated / self.head_dim
        return options

    def experts(self, count: str = "num_experts") -> Json:
        return self.taken(**{count: "expert_count"}, num_experts_per_tok="expert_used_count")

    def routed(self, count: str = "num_experts") -> Json:
        """For a family whose experts have a size of their own."""
        return self.experts(count) | self.taken(moe_intermediate_size="expert_feed_forward_length")


def kinds(flags: list[Any], when_set: str) -> list[str]:
    return [when_set if flag else FULL for flag in flags]
