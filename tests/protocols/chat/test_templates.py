"""Real chat templates, and some made in the likeness of others: what reaches the prompt, and what comes back."""

import json

import pytest

from support.dialects import BOTH, REAL_TEMPLATES, TEMPLATES, TOOLS, WRITTEN, XML_TEMPLATE, needs_templates
from tsllm.errors import RequestError

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}@CALLS<|im_end|>\n{% endfor %}"
CHATML += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
SHOWS_TOOLS = "{% if tools %}{{ tools | tojson }}@HINT{% endif %}"


def chatml(calls="", hint=None):
    loop = f"{{% for c in m.tool_calls %}}{calls}{{% endfor %}}" if calls else ""
    return ("" if hint is None else SHOWS_TOOLS.replace("@HINT", hint)) + CHATML.replace("@CALLS", loop)


LIKENESSES = {
    "smollm3": chatml(hint="Answer within <tool_call></tool_call>.").replace(
        "m.role", "m.role.replace('tool', 'user')"
    ),
    "granite": chatml(hint="Respond with <|tool_call|> and a list."),
    "phi4_mini": CHATML.replace("@CALLS", "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}"),
    "deepseek_v31": chatml(
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{{ c.function.name }}<｜tool▁sep｜>"
        "{{ c.function.arguments | tojson }}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "magistral": "{% if messages[0].role != 'system' %}Draft in [THINK][/THINK].{% endif %}"
    + chatml(
        "{{ raise_exception('id') if c.id | length != 9 }}"
        "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}",
        "",
    ),
    "xml": XML_TEMPLATE,
}
THINK = "<think>\nHm.\n</think>\n\n"
OPENED = "Hm.\n</think>\n\n"
# By template: its dialect, and how its model thinks when asked to. Any other is taught Hermes, and does not think.
FAMILIES = {
    "deepseekv3": ("deepseek_v3", OPENED),
    "diffusion_gemma": ("gemma4", "<|channel>thought\nHm.\n<channel|>"),
    "glm4moe": ("glm45", f"\n{THINK}"),
    "gptoss": ("openai", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"),
    "lfm2": ("lfm2", ""),
    "lfm2_2_5": ("lfm2", THINK),
    **dict.fromkeys(("llama3_1", "llama3_2"), ("llama3_json", "")),
    **dict.fromkeys(("nemotron_3_nano", "nemotron_3_super", "nemotron_3_ultra"), ("qwen3_xml", OPENED)),
    **dict.fromkeys(("qwen3_5_nothink", "qwen3_5_think", "qwen3_6", "xml"), ("qwen3_xml", OPENED)),
    "qwen3": ("hermes", THINK),
    "granite": ("granite", ""),
    "phi4_mini": ("phi4_mini_json", ""),
    "deepseek_v31": ("deepseek_v31", ""),
    "magistral": ("mistral_v11", "[THINK]Hm.[/THINK]"),
}


def real(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def call(call_id, arguments):
    return {"id": call_id, "type": "function", "function": {"name": "look_up", "arguments": arguments}}


CONVERSATION = [
    {"role": "system", "content": "text01"},
    {"role": "developer", "content": "text02"},
    {"role": "assistant", "content": "text03"},
    {"role": "user", "content": "text04", "name": "text05"},
    {"role": "user", "content": [{"type": "text", "text": "text06"}]},
    {
        "role": "assistant",
        "content": "text07",
        "reasoning_content": "Hm.",
        "tool_calls": [call("call_1", '{"code": "text08"}'), call("call_2", '{"code": "text09')],
    },
    {"role": "tool", "tool_call_id": "call_2", "content": "text11"},
    {"role": "tool", "tool_call_id": "call_1", "content": "text10"},
    {"role": "system", "content": "text12"},
    {"role": "assistant", "content": "text13", "tool_calls": [call("call_3", '{"code": "text14"}')]},
    {"role": "tool", "tool_call_id": "call_3", "content": "text15"},
    {"role": "assistant", "content": "text16"},
    {"role": "tool", "tool_call_id": "orphan", "content": "text17"},
    {"role": "user", "content": "text18"},
]


@pytest.mark.parametrize("name", [*LIKENESSES, *REAL_TEMPLATES])
def test_a_family(model_with, say, name):
    dialect, thought = FAMILIES.get(name, ("hermes", ""))
    written = thought + WRITTEN[dialect]
    api = model_with(LIKENESSES.get(name) or real(name), written)
    assert api.llm.model.chat_format.dialect.name == dialect

    for count in (5, 8, 11, len(CONVERSATION)):
        prompt = api.prompt_of("v1/chat/completions", messages=CONVERSATION[:count], tools=TOOLS)
        sent = [f"text{number:02}" for number in range(1, 19) if f"text{number:02}" in str(CONVERSATION[:count])]
        assert [text for text in (*sent, "Finds a town", "now") if text not in prompt] == []
    assert prompt.index("text10") < prompt.index("text11")

    say(api, written)
    (choice,) = (reply := api.chat(tools=TOOLS, reasoning_effort="high"))["choices"]
    calls = [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in choice["message"]["tool_calls"]]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    assert calls == (BOTH[:1] if dialect == "openai" else BOTH)
    assert choice["message"].get("reasoning_content") == ("Hm." if thought else None)
    assert bool(reply["usage"]["completion_tokens_details"]["reasoning_tokens"]) == bool(thought)


@needs_templates
@pytest.mark.parametrize("name", ["diffusion_gemma", "glm4moe", "qwen3", "qwen3_5_think", "llama3_1", "gptoss"])
def test_a_conversation_that_a_template_takes_is_not_rewritten(model_with, name):
    api = model_with(real(name))
    tools, made = TOOLS[:1], call("call_1", {"code": "1"})
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Bern"},
    ]
    expected = api.llm.model.chat_template.render(messages, tools=tools)
    assert api.prompt_of("v1/chat/completions", messages=messages, tools=tools) == expected


def test_a_result_is_not_shown_as_the_users_own_words(model_with):
    prompt = model_with(LIKENESSES["smollm3"]).prompt_of("v1/chat/completions", messages=CONVERSATION[:8], tools=TOOLS)
    assert '{"name": "look_up", "arguments": {"code": "text08"}}' in prompt
    assert "user\n<tool_response>\ntext10\n</tool_response>" in prompt


@needs_templates
def test_a_message_is_continued_in_a_template_that_wants_parts(model_with):
    messages = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "It is"}]
    assert model_with(real("idefics3")).prompt_of("v1/messages", messages=messages, max_tokens=1).endswith(": It is")


@needs_templates
def test_llm_chat_loses_nothing_either(model_with):
    llm = model_with(real("llava_next")).llm
    (output,) = llm.chat([{"role": "user", "content": "text01"}], tools=TOOLS)
    prompt = llm.model.input_processor.tokenizer.decode(output.prompt_token_ids)
    assert "text01" in prompt and "look_up" in prompt


@needs_templates
@pytest.mark.parametrize(
    ("name", "effort", "shown"),
    [
        ("qwen3", "none", "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3_5_nothink", "low", "assistant\n<think>\n"),
        ("diffusion_gemma", "medium", "<|think|>"),
        ("nemotron_3_super", "low", "{reasoning effort: low}"),
        ("gptoss", "xhigh", "Reasoning: high"),
        ("gptoss", "minimal", "Reasoning: low"),
        ("gptoss", "none", "<|channel|>analysis<|message|><|end|><|start|>assistant"),
        ("deepseekv3", "none", "<think>\n</think>"),
    ],
)
def test_reasoning_effort_sets_the_templates_own_switch(model_with, name, effort, shown):
    api, messages = model_with(real(name)), [{"role": "user", "content": "Hi"}]
    chosen, default = (
        api.prompt_of("v1/chat/completions", messages=messages, reasoning_effort=e) for e in (effort, None)
    )
    assert shown in chosen and chosen != default


def test_an_unknown_dialect_is_refused_unless_a_grammar_writes_the_call(model_with):
    for template in (chatml("@@{{ c.function.name }} {{ c.function.arguments | tojson }}", ""), chatml(hint="")):
        api = model_with(template)
        (finding,) = api.llm.model.chat_format.findings()
        assert finding.level == "warning"
        with pytest.raises(RequestError, match="dialect that is not known") as raised:
            api.chat(tools=TOOLS)
        assert raised.value.status == 400
        reply = api.chat(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "now"}})
        assert reply["choices"][0]["message"]["tool_calls"][0]["function"] == {"name": "now", "arguments": "{}"}
    assert model_with(template, settings={"tool_call_parser": "glm45"}).chat(tools=TOOLS, max_tokens=1)["choices"]


def test_json_between_new_markers_is_derived(model_with, say):
    api = model_with(chatml("<act>{{ c.function | tojson }}</act>", ""))
    say(api, 'Well.<act>{"name": "now", "arguments": {}}</act>')
    message = api.chat(tools=TOOLS)["choices"][0]["message"]
    assert (message["content"], message["tool_calls"][0]["function"]["name"]) == ("Well.", "now")


def shipped(thinking, **tool_calls):
    fields = {"thinking": {"open": thinking[0], "close": thinking[1]}, "tool_calls": tool_calls, "content": {}}
    return {"start_anchor": "<|im_start|>assistant\n", "fields": fields}


def test_a_shipped_response_template_is_honoured(model_with, say):
    spec = shipped(
        ("<|muse|>", "<|/muse|>"),
        open_pattern=r"<\|do\|>(?P<name>\w+)\n",
        close="<|done|>",
        repeats=True,
        content="kv-lines",
        transform={"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    )
    written = "<|muse|> Hm. <|/muse|>\nOn it.<|do|>look_up\ncode: 0042\ndays: 3<|done|>"
    api = model_with(chatml(hint=""), written, response_template=spec)
    say(api, written)
    message = api.chat(tools=TOOLS)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "On it.")
    assert message["tool_calls"][0]["function"] == {"name": "look_up", "arguments": '{"code": "0042", "days": 3}'}
    say(api, "<|muse|>Hm.<|/muse|>yes")
    message = api.chat(guided_choice=["yes"])["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "yes")


def test_a_shipped_template_that_reads_as_ours_does_leaves_the_arguments_streaming(model_with):
    calls = {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "transform": {"function": "{content}"}}
    template = chatml("<tool_call>\n{{ c.function | tojson }}\n</tool_call>", "")
    dialect = model_with(
        template, response_template=shipped(("<think>", "</think>"), **calls)
    ).llm.model.chat_format.dialect
    assert (dialect.name, dialect.shipped) == ("hermes", None)
