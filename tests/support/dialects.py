"""Replies as each family writes them, and tiny models whose tokenizers have the family's special tokens."""

import json
import re
import shutil

import pytest
import tokenizers

from support.models import ROOT

TEMPLATES = ROOT.parent / "shared/data/chat-templates"
needs_templates = pytest.mark.skipif(not TEMPLATES.is_dir(), reason="the real chat templates are not here")
REAL_TEMPLATES = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))

SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "days": {"type": "integer"},
        "fast": {"type": "boolean"},
        "tags": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["code"],
}
TOOLS = [
    {"type": "function", "function": {"name": "look_up", "description": "Finds a town.", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
ARGUMENTS = {"code": "0042", "days": 3, "fast": True, "tags": ['é "x"', "7"]}
BOTH = [("look_up", ARGUMENTS), ("now", {})]

_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
_TAGS = json.dumps(ARGUMENTS["tags"], ensure_ascii=False)
_FIRST, _SECOND = f'{{"name": "look_up", "arguments": {_JSON}}}', '{"name": "now", "arguments": {}}'
_VALUES = {"code": "0042", "days": "3", "fast": "true", "tags": _TAGS}


def _pairs(form):
    return "".join(form.format(key, value, string=str(key == "code").lower()) for key, value in _VALUES.items())


def _invoked(outer, prefix, attribute=""):
    pairs = _pairs(f'<{prefix}parameter name="{{}}"{attribute}>{{}}</{prefix}parameter>\n')
    calls = f'<{prefix}invoke name="look_up">\n{pairs}</{prefix}invoke>\n<{prefix}invoke name="now">\n</{prefix}invoke>'
    return f"<{outer}>\n{calls}\n</{outer}>"


def _xml(tag, margin):
    pairs = _pairs(f"<parameter={{}}>{margin}{{}}{margin}</parameter>\n")
    return f"<{tag}>\n<function=look_up>\n{pairs}</function>\n</{tag}>\n<{tag}>\n<function=now>\n</function>\n</{tag}>"


# BOTH, by the name of the dialect. gpt-oss ends its turn at the first call.
WRITTEN = {
    "command": '<|START_ACTION|>[{"tool_call_id": "0", "tool_name": "look_up", "parameters": ' + _JSON + "}, "
    '{"tool_call_id": "1", "tool_name": "now", "parameters": {}}]<|END_ACTION|>',
    "deepseek_v3": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>look_up\n```json\n{_JSON}\n```"
    "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜>"
    "<｜tool▁calls▁end｜>",
    "deepseek_v31": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>look_up<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>"
    "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v32": _invoked("｜DSML｜function_calls", "｜DSML｜", ' string="{string}"'),
    "deepseek_v4": _invoked("｜DSML｜tool_calls", "｜DSML｜", ' string="{string}"'),
    "gemma4": '<|tool_call>call:look_up{code:<|"|>0042<|"|>,days:3,fast:true,tags:[<|"|>é "x"<|"|>,<|"|>7<|"|>]}'
    "<tool_call|><|tool_call>call:now{}<tool_call|>",
    "glm45": "<tool_call>look_up\n" + _pairs("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n") + "</tool_call>\n"
    "<tool_call>now\n</tool_call>",
    "glm47": "<tool_call>look_up" + _pairs("<arg_key>{}</arg_key><arg_value>{}</arg_value>") + "</tool_call>"
    "<tool_call>now</tool_call>",
    "granite": f"<|tool_call|>[{_FIRST}, {_SECOND}]",
    "hermes": f"<tool_call>\n{_FIRST}\n</tool_call>\n<tool_call>\n{_SECOND}\n</tool_call>",
    "kimi_k2": f"<|tool_calls_section_begin|><|tool_call_begin|>functions.look_up:0<|tool_call_argument_begin|>{_JSON}"
    "<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
    "<|tool_calls_section_end|>",
    "lfm2": "<|tool_call_start|>[look_up(code='0042', days=3, fast=True, tags=['é \"x\"', '7']), now()]"
    "<|tool_call_end|>",
    "llama3_json": f"{_FIRST}; {_SECOND}".replace("arguments", "parameters"),
    "minimax_m2": _invoked("minimax:tool_call", ""),
    "mistral": f"[TOOL_CALLS][{_FIRST}, {_SECOND}]",
    "mistral_v11": f"[TOOL_CALLS]look_up[ARGS]{_JSON}[TOOL_CALLS]now[CALL_ID]a1B2c3D4e[ARGS]{{}}",
    "nemotron_json": f"<TOOLCALL>[{_FIRST}, {_SECOND}]</TOOLCALL>",
    "openai": f"<|channel|>commentary to=functions.look_up <|constrain|>json<|message|>{_JSON}",
    "phi4_mini_json": f"<|tool_call|>[{_FIRST}, {_SECOND}]<|/tool_call|>",
    "qwen3_xml": _xml("tool_call", "\n"),
    "seed_oss": _xml("seed:tool_call", ""),
}

# Thinks unless told not to, and writes calls in Qwen3.5's XML.
XML_TEMPLATE = """
{%- if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments.items() %}<parameter={{ key }}>
{{ value if value is string else value | tojson }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
<think>{% if enable_thinking is false %}</think>{% endif %}{% endif %}"""

_SPECIAL = re.compile(
    r"<[|｜][^<>\s]*>|<\w+\|>|｜DSML｜|\[/?[A-Z_]{4,}\]|</?(?:seed:|minimax:)?(?:think|tool_call|arg_key|arg_value)>"
)


def save_with_template(folder, weights, template, written="", **config):
    """`weights` is a tiny model with 512 tokens. Each byte is one, as is each marker in the two texts."""
    shutil.copytree(weights, folder, dirs_exist_ok=True)
    alphabet = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    markers = {marker for marker in _SPECIAL.findall(template + written) if "DSML" not in marker}
    backend.add_special_tokens([*alphabet[:3], *sorted(markers), *["｜DSML｜"] * ("DSML" in template + written)])
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
