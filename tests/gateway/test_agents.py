"""Agent frameworks and their clients, through the gateway, on the model of scripted_handler.py."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import agents
import anthropic
import openai
import pydantic
import pydantic_ai
import pytest
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from support.gateway import KEY
from support.models import smol_folder

QUESTION = "Which town has the code 0042?"
MESSAGES = [{"role": "user", "content": QUESTION}]


class Place(pydantic.BaseModel):
    town: str


def look_up(code: str) -> str:
    """Find the town that has a code."""
    return {"0042": "Bern"}[code]


def test_openai_responses(gateway):
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=KEY, max_retries=0)
    tools = [{"type": "function", "name": "look_up", "parameters": {"properties": {"code": {"type": "string"}}}}]
    with client.responses.stream(model="agent", input=QUESTION, tools=tools) as stream:
        thought, call = stream.get_final_response().output
    assert (thought.content[0].text, call.arguments) == ("Let me see.", '{"code": "0042"}')
    history = [*MESSAGES, thought, call, {"type": "function_call_output", "call_id": call.call_id, "output": "Bern"}]
    parsed = client.responses.parse(model="agent", input=history, instructions="Answer as JSON.", text_format=Place)
    assert parsed.output_parsed == Place(town="Bern")
    with pytest.raises(openai.BadRequestError, match="stores no responses"):
        client.responses.create(model="agent", input="Hi", previous_response_id=parsed.id)
    with pytest.raises(openai.APIError, match="maximum context length") as raised:
        list(client.responses.create(model="agent", input="Hi", max_output_tokens=10**6, stream=True))
    assert raised.value.code == "context_length_exceeded" and not isinstance(raised.value, openai.APIStatusError)


def test_anthropic(gateway):
    client = anthropic.Anthropic(base_url=gateway.url, api_key=KEY, max_retries=0)
    options = {"model": "agent", "max_tokens": 2000, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    runner = client.beta.messages.tool_runner(**options, messages=MESSAGES, tools=[anthropic.beta_tool(look_up)])
    assert runner.until_done().content[-1].text == "It is Bern."

    tools = [anthropic.beta_tool(look_up).to_dict()]
    with client.messages.stream(**options, messages=MESSAGES, tools=tools) as stream:
        message = stream.get_final_message()
    assert (message.content[0].thinking, message.content[1].input) == ("Let me see.", {"code": "0042"})
    counted = client.messages.count_tokens(model="agent", messages=MESSAGES, tools=tools, thinking=options["thinking"])
    assert counted.input_tokens == message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_errors_have_the_form_of_the_api_that_was_called(gateway):
    client = anthropic.Anthropic(base_url=gateway.url, api_key=KEY, max_retries=0)
    bang = gateway.http.post("/tokenize", json={"model": "markup", "prompt": "!"}).json()["tokens"][0]
    shouting = {"model": "markup", "extra_body": {"logit_bias": {bang: 100}}}
    for own, options, kind in (
        (client.with_options(api_key="wrong"), {}, "authentication_error"),
        (client, {"model": "claude"}, "not_found_error"),
        (client, {"stop_sequences": ["a"] * 99}, "invalid_request_error"),
        (client, shouting, "api_error"),
    ):
        for stream in (False, True):
            with pytest.raises(anthropic.APIStatusError) as raised:
                list(
                    own.messages.create(
                        **{"model": "agent"} | options, messages=MESSAGES, max_tokens=600, stream=stream
                    )
                )
            assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", kind)
    responses = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=KEY, max_retries=0).responses
    with pytest.raises(openai.APIError, match="no shouting"):
        list(responses.create(**shouting, input="Hi", max_output_tokens=600, stream=True))


def test_openai_agents(gateway):
    agents.set_tracing_disabled(True)
    tools = [agents.function_tool(look_up)]

    async def run():
        client = openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=KEY, max_retries=0)
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
        typed = agents.Agent("a", instructions="Answer as JSON.", model="agent", tools=tools, output_type=Place)
        streamed = agents.Runner.run_streamed(
            agents.Agent("a", model="agent", tools=tools), QUESTION, run_config=config
        )
        async for _ in streamed.stream_events():
            pass
        return (await agents.Runner.run(typed, QUESTION, run_config=config)).final_output, streamed.final_output

    assert asyncio.run(run()) == (Place(town="Bern"), "It is Bern.")
    assert "POST /v1/responses 200" in gateway.log


@pytest.mark.parametrize("model_type", [OpenAIChatModel, OpenAIResponsesModel, AnthropicModel])
def test_pydantic_ai(gateway, model_type):
    async def run():
        if model_type is AnthropicModel:
            provider = AnthropicProvider(base_url=gateway.url, api_key=KEY)
        else:
            provider = OpenAIProvider(base_url=f"{gateway.url}/v1", api_key=KEY)
        agent = pydantic_ai.Agent(model_type("agent", provider=provider), tools=[look_up])
        async with agent.run_stream(QUESTION) as streamed:
            return (await agent.run(QUESTION)).output, await streamed.get_output()

    assert asyncio.run(run()) == ("It is Bern.", "It is Bern.")


def test_guidellm(gateway, tmp_path):
    options = {
        "backend": f"kind=openai_http,target={gateway.url},model=long,api_key={KEY}",
        "tokenizer": f"kind=hf_auto,model={smol_folder()}",
        "data": "kind=synthetic_text,prompt_tokens=20,output_tokens=7",
        "profile": "kind=synchronous",
        "constraint": "kind=max_requests,count=3",
        "output": f"kind=json,path={tmp_path / 'report.json'}",
    }
    command = [Path(sys.executable).with_name("guidellm"), "run", *(f"--{k}={v}" for k, v in options.items())]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    requests = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["requests"]
    assert ([request["output_tokens"] for request in requests["successful"]], requests["errored"]) == ([7, 7, 7], [])
