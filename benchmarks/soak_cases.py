"""The soak's model, its good requests with the one right reply of each, and its bad ones."""

import json
import random
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from tsllm import LLM
from tsllm.bench.quality import PROSE
from tsllm.protocols.hooks import Hooks
from tsllm.protocols.http.body import Call
from tsllm.protocols.served import Served
from tsllm.protocols.service import TextService

COMPLETIONS, CHAT = "v1/completions", "v1/chat/completions"
BAD_BODIES = (b"{", b"[]", b'{"prompt": ""}', b'{"prompt": "a", "top_p": 7}', b'{"prompt": [-1]}', b"[" * 5000, b"\xff")
_COSTLY: list[dict[str, Any]] = [
    {"metadata": {"a": [{}] * 2_000_000}},
    {"guided_regex": r"((\w+\s?){1,200}){1,200}"},
    {"stop": [0] * 1_000_000},
    {"prompt": " " * 3_000_000},
    {"prompt": [[7] * 600] * 8, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 0},
]
COSTLY_BODIES = tuple(json.dumps({"prompt": "a"} | fields, separators=(",", ":")).encode() for fields in _COSTLY)
_CASES = 300
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant\\n"
)
_SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["x", "y"]}},
    "required": ["a"],
    "additionalProperties": False,
}
_TOOLS = [{"type": "function", "function": {"name": "f", "parameters": _SCHEMA}}]
_FORMAT = {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}
# Each with its route and its weight.
_KINDS: list[tuple[dict[str, Any], str, int]] = [
    ({}, COMPLETIONS, 60),
    ({"n": 3, "echo": True, "logprobs": 2}, COMPLETIONS, 2),
    ({"guided_regex": "[a-c]{2,5}"}, COMPLETIONS, 6),
    ({"stop": ["e"]}, CHAT, 24),
    ({"response_format": _FORMAT, "max_tokens": 20}, CHAT, 5),
    ({"tools": _TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 60}, CHAT, 3),
]


class Case(NamedTuple):
    route: str
    body: dict[str, Any]
    expected: dict[str, Any]


def save_tiny_hybrid(folder: Path, seed: int = 0) -> None:
    """A gated delta-rule layer and an attention layer, with random weights and a small byte-level tokenizer."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    pairs = tokenizers.ByteLevelBPETokenizer()
    pairs.train([str(PROSE)], 512, special_tokens=["<|im_end|>", "<|im_start|>"], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(pairs.to_str())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=_TEMPLATE)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 512, "head_dim": 16, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 1}
    sizes |= {"linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    layers = ["linear_attention", "full_attention"]
    config = AutoConfig.for_model("qwen3_5_text", layer_types=layers, initializer_range=0.3, eos_token_id=0, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def save_adapter(folder: Path, model: Path, seed: int) -> None:
    """A PEFT adapter with random weights, strong enough to change the replies."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(seed)
    config = LoraConfig(r=4, lora_alpha=64, target_modules=["up_proj", "down_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(folder)


def events_of(reply: bytes) -> list[dict[str, Any]]:
    """A stream's events before its [DONE], or a whole reply as one."""
    if reply.startswith(b"data:"):
        return [json.loads(part[6:]) for part in reply.split(b"\n\n")[:-2]]
    return [json.loads(reply)]


def essence(events: list[dict[str, Any]]) -> dict[str, Any]:
    """What a reply says, whether it is one object or a stream's many, without its ids."""
    said: dict[str, Any] = {}
    for choice in (choice for event in events for choice in event["choices"]):
        message = choice.get("message") or choice.get("delta") or {}
        calls = [call["function"] for call in message.get("tool_calls", ())]
        parts = {
            "text": choice.get("text") or message.get("content") or "",
            "calls": "".join(call.get("name", "") + call["arguments"] for call in calls),
            "logprobs": (choice["logprobs"] or {}).get("token_logprobs", []),
            "end": choice["finish_reason"] or "",
        }
        for name, part in parts.items():
            key = f"{name} {choice['index']}"
            said[key] = said[key] + part if key in said else part
    return said


def make_cases(archive: Path, adapter: Path | None = None, count: int = _CASES) -> list[Case]:
    """A row's logits do not depend on its batch, so what a request gives alone is its only right reply."""
    chance, words, cases = random.Random(0), PROSE.read_text("utf-8").split(), []
    settings: dict[str, Any] = {"lora_modules": {"adapter": str(adapter)}} if adapter else {}
    with LLM(archive, enable_prefix_caching=False, **settings) as llm:
        service, engine = TextService(Served(llm.model, llm.settings, "llm", "1.0", Hooks())), llm.model.engine
        for seed in range(count):
            fields, route, _ = chance.choices(_KINDS, [kind[2] for kind in _KINDS])[0]
            prompt = " ".join(words[(at := chance.randrange(20) * 20) : at + chance.randint(1, 20)])
            body: dict[str, Any] = {"max_tokens": chance.randint(1, 6), "seed": seed, "temperature": seed % 2} | fields
            body |= {"messages": [{"role": "user", "content": prompt}]} if route == CHAT else {"prompt": prompt}
            reply, data = service.open(Call({"body": body}, route, model="adapter" if adapter else "")), b""
            for generation in reply.generations:
                engine.add(generation)
            while not reply.done:
                engine.step()
                data += reply.drain()
            cases.append(Case(route, body, essence([json.loads(data)])))
    return cases
