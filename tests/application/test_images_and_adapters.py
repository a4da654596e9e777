"""Images in the three chat APIs and on the page, and adapters by name, through real servers."""

import base64
import shutil

import anthropic
import openai
import pytest
from playwright.sync_api import expect, sync_playwright

from support.torchserve import free_port, tsllm_command
from support.vision_models import asking, data_url, encoded, noise
from tsllm import LLM, SamplingParams

IMAGE = noise(70, 40)
# Only printable characters, and few of them twice.
BIAS = dict.fromkeys((*range(16), *range(110, 300)), -100)
GREEDY = {"temperature": 0, "extra_body": {"logit_bias": BIAS, "repetition_penalty": 50}}
PARAMS = SamplingParams(max_tokens=12, temperature=0, logit_bias=BIAS, repetition_penalty=50)


@pytest.fixture(scope="module")
def vision_model(store):
    return LLM(store / "vlm.mar", lora_modules={"later": store / "later"})


@pytest.mark.parametrize("where", ["stock", "vlm_gateway"])
def test_all_three_apis_take_an_image_and_an_adapter(where, vision_model, request):
    server = request.getfixturevalue(where)
    base = f"{server.url}/predictions/vlm/1.0" if where == "stock" else server.url
    client, claude = openai.OpenAI(base_url=f"{base}/v1", api_key="-"), anthropic.Anthropic(base_url=base, api_key="-")
    names, url = ["vlm", "built", *["later"] * (where == "vlm_gateway")], data_url(IMAGE)
    assert [card.id for card in client.models.list() if card.id != "embed"] == names
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(encoded(IMAGE)).decode()}
    question, texts = {"type": "text", "text": "What?"}, set()
    for name in names:
        (expected,) = vision_model.chat([asking(IMAGE, "What?")], PARAMS, lora=None if name == "vlm" else name)
        texts.add(expected.text)
        content = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}}, question]
        chat = client.chat.completions.create(
            model=name, messages=[{"role": "user", "content": content}], max_tokens=12, **GREEDY
        )
        assert (chat.model, chat.choices[0].message.content) == (name, expected.text)
        content = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}]
        response = client.responses.create(
            model=name, input=[{"role": "user", "content": content}], max_output_tokens=12, **GREEDY
        )
        assert (response.model, response.output_text) == (name, expected.text)
        messages = [{"role": "user", "content": [{"type": "image", "source": source}, question]}]
        options = GREEDY["extra_body"] | {"temperature": 0}
        with claude.messages.stream(model=name, messages=messages, max_tokens=12, extra_body=options) as stream:
            assert stream.get_final_text() == expected.text
        assert claude.messages.count_tokens(model=name, messages=messages).input_tokens == len(
            expected.prompt_token_ids
        )
    assert len(texts) == len(names)
    with pytest.raises(openai.NotFoundError, match="built"):
        client.completions.create(model="biult", prompt="a")


def test_an_adapter_has_a_url_of_its_own_behind_the_gateway(vlm_gateway, vision_model):
    (expected,) = vision_model.generate("Hi", PARAMS, lora="later")
    body = {"instances": ["Hi"], "parameters": {"max_tokens": 12, **GREEDY["extra_body"]}}
    for path in ("/predictions/later", "/v1/models/later:predict", "/invocations?model=later"):
        assert vlm_gateway.http.post(path, json=body).json() == {"predictions": [expected.text]}
    assert vlm_gateway.http.get("/v1/models/later").json()["parent"] == "vlm"


def test_serve_refuses_an_adapter_before_it_starts_anything(store):
    for archives, lora, message in (
        (["llm"], "x", "--lora x: The adapter"),
        (["llm", "vlm"], "x", "cannot tell which model it is for"),
        (["embed", "vlm"], "embed", "two are named embed"),
    ):
        arguments = *(store / f"{name}.mar" for name in archives), "--lora", f"{lora}={store / 'later'}"
        assert message in tsllm_command("serve", *arguments, "--port", free_port()).stderr


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_sends_a_picture(vlm_gateway):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(vlm_gateway.url)
        expect(page.locator("#model option")).to_have_text(["vlm", "built", "later"])
        page.click("summary")
        page.fill("#max_tokens", "3")
        with page.expect_file_chooser() as chooser:
            page.click("#attach")
        photo = {"name": "a.png", "mimeType": "image/png", "buffer": encoded(IMAGE.resize((3072, 1000)))}
        chooser.value.set_files([photo, photo, {"name": "b.png", "mimeType": "image/png", "buffer": b"text"}])
        expect(page.locator("#status")).to_contain_text("b.png is not a picture that this browser reads.")
        page.locator("#pictures button").first.click()
        page.reload()
        expect(page.locator("#pictures img")).to_have_js_property("naturalWidth", 1536)
        page.fill("#prompt", "What?")
        page.press("#prompt", "Enter")
        with page.expect_response("**/v1/chat/completions") as sent:
            page.get_by_role("button", name="Send without what cannot be read").click()
        parts = sent.value.request.post_data_json["messages"][0]["content"]
        assert (sent.value.status, [part["type"] for part in parts]) == (200, ["image_url", "text"])
        expect(page.locator("#status")).to_contain_text("3 tokens")
        expect(page.locator(".user img")).to_have_count(1)
        expect(page.locator("#pictures img")).to_have_count(0)
