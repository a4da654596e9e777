"""A real thinking model in a loop of two calls, the second of which needs the first one's result."""

import json

import openai
import pytest

from support.gateway import KEY, serving

pytestmark = pytest.mark.large

FUNCTIONS = {"get_customer_city": ("customer_id", {"C-0042": "Bern"}), "get_temperature": ("city", {"Bern": "17 °C"})}
DESCRIPTIONS = {
    "get_customer_city": "Get the city a customer lives in.",
    "get_temperature": "Get a city's temperature.",
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": DESCRIPTIONS[name],
            "parameters": {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]},
        },
    }
    for name, (key, _) in FUNCTIONS.items()
]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    options = "--name", "llm", "--quantize", "int8", "--set", "max_model_len=8192"
    with serving(tmp_path_factory.mktemp("smollm3"), "HuggingFaceTB/SmolLM3-3B", *options, seconds=900) as gateway:
        yield openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=KEY, max_retries=0, timeout=1200)


@pytest.mark.parametrize("effort", ["none", "medium"])
def test_smollm3(client, effort):
    question = "What is the temperature where customer C-0042 lives? Find the city first, and call one tool at a time."
    messages, called = [{"role": "user", "content": question}], []
    options = {"model": "llm", "tools": TOOLS, "parallel_tool_calls": False, "temperature": 0, "max_tokens": 1500}
    for _ in range(4):
        reply = client.chat.completions.create(messages=messages, reasoning_effort=effort, **options)
        messages.append(message := reply.choices[0].message)
        print(message.to_dict(), reply.usage.to_dict())
        assert (reply.usage.completion_tokens_details.reasoning_tokens > 0) == (effort != "none") or called
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            key, results = FUNCTIONS[call.function.name]
            called.append(call.function.name)
            result = results.get(json.loads(call.function.arguments)[key], "unknown")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert (called[0], called[-1]) == tuple(FUNCTIONS)
    assert "17" in message.content
