"""The ways in which model families write their thinking and their tool calls. syntax.py explains the forms."""

from dataclasses import replace

from tsllm.text.parsers.syntax import ID, NAME, Calls, Pairs, Thinking
from tsllm.text.parsers.values import RAW_QUOTE

THINK = Thinking("<think>", "</think>")


def _command_thinking(answer: str) -> Thinking:
    markers = f"<|START_{answer}|>", f"<|END_{answer}|>"
    frame = rf"<\|(?:START|END)_{answer}\|>"
    return Thinking("<|START_THINKING|>", "<|END_THINKING|>", "", markers[0], markers, (frame,))


# Detection takes the first match, so the most specific come first.
THINKING = {
    "harmony": Thinking(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        after="<|start|>assistant",
        answer="<|channel|>final<|message|>",
        frame_markers=("<|channel|>", "<|start|>", "<|end|>", "<|return|>", "<|call|>"),
        frames=(
            r"<\|channel\|>[^<]{0,200}+(?:<\|constrain\|>[^<]{0,32}+)?<\|message\|>",
            r"<\|start\|>assistant",
            r"<\|(?:end|return|call)\|>",
        ),
    ),
    "gemma4": Thinking(
        "<|channel>thought\n", "<channel|>", frame_markers=("<|channel>", "<channel|>"), frames=(r"<channel\|>",)
    ),
    "command": _command_thinking("RESPONSE"),
    "command_a": _command_thinking("TEXT"),
    "granite": replace(
        THINK, answer="<response>", frame_markers=("<response>", "</response>"), frames=("</?response>",)
    ),
    "mistral": Thinking("[THINK]", "[/THINK]"),
    "seed": Thinking("<seed:think>", "</seed:think>"),
    "think": THINK,
}

_OBJECT = '{"name": "{name}", "arguments": '


def json_calls(marker: str, closer: str = "", *, listed: bool) -> Calls:
    """JSON objects after a marker: all in one list, or each with a marker of its own."""
    if listed:
        return Calls((marker,), (_OBJECT,), "}", f"{marker}[", ", ", f"]{closer}", objects=True, hints=(marker,))
    return Calls((marker,), (f"{marker}\n{_OBJECT}",), f"}}\n{closer}", between="\n", objects=True, hints=(marker,))


def _xml_calls(tag: str, margin: str) -> Calls:
    """Qwen3-Coder often leaves the outer tag out."""
    return Calls(
        (f"<{tag}>", "<function="),
        (f"<{tag}>\n<function={{name}}>\n", "<function={name}>\n"),
        f"</function>\n</{tag}>",
        between="\n",
        pairs=Pairs(f"<parameter={{key}}>{margin}", f"{margin}</parameter>\n"),
        objects=True,
    )


def _invoked_calls(outer: str, prefix: str, attribute: str = "") -> Calls:
    return Calls(
        (f"<{outer}>",),
        (f'<{prefix}invoke name="{{name}}">\n',),
        f"</{prefix}invoke>\n",
        begin=f"<{outer}>\n",
        end=f"</{outer}>",
        pairs=Pairs(f'<{prefix}parameter name="{{key}}"{attribute}>', f"</{prefix}parameter>\n"),
    )


# The syntax that a grammar forces on a model whose own syntax is unknown.
BARE_JSON = Calls((), (_OBJECT,), "}", between="\n", objects=True, bare=True)

_MISTRAL = replace(
    json_calls("[TOOL_CALLS]", listed=True),
    other_heads=(rf"\[TOOL_CALLS\] ?{NAME}(?:\[CALL_ID\]{ID})?(?:\[ARGS\])? ?(?=\{{)",),
    id_form="{id}",
)
_DEEPSEEK = Calls(
    ("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"),
    ("<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",),
    "\n```<｜tool▁call▁end｜>",
    begin="<｜tool▁calls▁begin｜>",
    between="\n",
    end="<｜tool▁calls▁end｜>",
    hints=("<｜tool▁calls▁begin｜>", "<｜tool▁outputs▁begin｜>"),
)

# By the names of the tool_call_parser setting. Where hints fit several, the first is taken.
CALLS = {
    "phi4_mini_json": replace(
        json_calls("<|tool_call|>", "<|/tool_call|>", listed=True),
        markers=("<|tool_call|>", "functools["),
        hints=("<|/tool_call|>", "<|/tool|>"),
    ),
    "granite": replace(
        json_calls("<|tool_call|>", listed=True),
        markers=("<|tool_call|>", "<tool_call>"),
        other_tags=("</tool_call>",),
        bare=True,
    ),
    "lfm2": Calls(
        ("<|tool_call_start|>",),
        ("{name}",),
        begin="<|tool_call_start|>[",
        between=", ",
        end="]<|tool_call_end|>",
        pairs=Pairs("{key}=", between=", ", quote=None, open="(", close=")"),
        objects=True,
        hints=("<|tool_call_start|>", "<|tool_list_start|>"),
    ),
    "hermes": replace(json_calls("<tool_call>", "</tool_call>", listed=False), bare=True),
    "qwen3_xml": _xml_calls("tool_call", "\n"),
    "seed_oss": _xml_calls("seed:tool_call", ""),
    "glm45": Calls(
        ("<tool_call>",),
        ("<tool_call>{name}\n",),
        "</tool_call>",
        between="\n",
        pairs=Pairs("<arg_key>{key}</arg_key>\n<arg_value>", "</arg_value>\n"),
    ),
    "glm47": Calls(
        ("<tool_call>",),
        ("<tool_call>{name}",),
        "</tool_call>",
        pairs=Pairs("<arg_key>{key}</arg_key><arg_value>", "</arg_value>"),
    ),
    "gemma4": Calls(
        ("<|tool_call>",),
        ("<|tool_call>call:{name}",),
        "<tool_call|>",
        pairs=Pairs("{key}:", between=",", quote=RAW_QUOTE, open="{", close="}"),
        other_tags=("<|tool_response>",),
    ),
    "openai": Calls(
        ("<|channel|>commentary to=", "<|channel|>analysis to=", "to=functions."),
        (
            "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
            " to=functions.{name}<|channel|>commentary json<|message|>",
        ),
        between=None,
        other_heads=(rf"(?:<\|channel\|>\w{{1,16}} )?to=(?:functions\.)?+{NAME}[\w <|>]{{0,64}}?<\|message\|>",),
    ),
    "mistral": _MISTRAL,
    "mistral_v11": Calls(
        ("[TOOL_CALLS]",),
        ("[TOOL_CALLS]{name}[ARGS]", "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]"),
        objects=True,
        other_heads=_MISTRAL.other_heads,
        id_form="{id}",
    ),
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v31": replace(
        _DEEPSEEK, heads=("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",), tail="<｜tool▁call▁end｜>", between=""
    ),
    "deepseek_v32": _invoked_calls("｜DSML｜function_calls", "｜DSML｜", ' string="{is_string}"'),
    "deepseek_v4": _invoked_calls("｜DSML｜tool_calls", "｜DSML｜", ' string="{is_string}"'),
    "minimax_m2": _invoked_calls("minimax:tool_call", ""),
    "kimi_k2": Calls(
        ("<|tool_calls_section_begin|>",),
        ("<|tool_call_begin|>functions.{name}:{id}<|tool_call_argument_begin|>",),
        "<|tool_call_end|>",
        begin="<|tool_calls_section_begin|>",
        end="<|tool_calls_section_end|>",
        other_heads=(rf"<\|tool_call_begin\|>\s?{NAME}:{ID}\s?<\|tool_call_argument_begin\|>",),
        hints=("<|tool_calls_section_begin|>",),
        id_form="functions.{name}:{id}",
        numbers_calls=True,
    ),
    "nemotron_json": json_calls("<TOOLCALL>", "</TOOLCALL>", listed=True),
    "command": replace(
        json_calls("<|START_ACTION|>", "<|END_ACTION|>", listed=True),
        heads=('{"tool_call_id": "{id}", "tool_name": "{name}", "parameters": ',),
    ),
    "llama3_json": replace(
        BARE_JSON, markers=("<|python_tag|>",), heads=('{"name": "{name}", "parameters": ',), between="; "
    ),
}
