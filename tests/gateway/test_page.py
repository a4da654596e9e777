"""The chat page: sending, replies, errors and the list of models."""

import re

import pytest
from playwright.sync_api import expect

from support.gateway import KEY
from support.page import CHAT, CONTEXT, MODELS, card, reload, reply_with, send, take_step, talk
from support.torchserve import wait_for


def test_markdown_is_shown_and_html_stays_text(page):
    page.select_option("#model", "markup")
    send(page, "<i>Hello</i>")
    expect(page.locator(".assistant")).to_contain_text("<img src=x onerror=alert(1)><b>bold</b>")
    expect(page.locator(".note")).to_contain_text("Cut off at the token limit")
    reply_with(page, "**Yes** [a](javascript:alert(1)) ![b](http://x.test/b.png)\n```\nx = '<b>'\n```")
    send(page, "More")
    page.get_by_label("Copy the code").click()
    assert page.evaluate("navigator.clipboard.readText()") == "x = '<b>'\n"
    expect(page.locator("#log strong")).to_have_text("Yes")
    assert page.locator("#log img, #log b, #log i, #log a[href^=javascript]").count() == 0


def test_nothing_typed_is_lost(page):
    send(page, "First")
    expect(page.locator("#status")).to_contain_text("3 tokens")
    page.fill("#prompt", "Draft")
    page.click("#clear")
    expect(page.locator(".user")).to_have_count(0)
    page.reload()
    page.click("#undo")
    expect(page.locator(".user")).to_have_text("First")
    values = [page.input_value(field) for field in ("#prompt", "#max_tokens", "#key")]
    assert values == ["Draft", "3", KEY]

    held = []
    page.route(CHAT, lambda route: held.append(route))
    page.press("#prompt", "Enter")
    expect(page.locator(".note").last).to_have_text("Waiting for the model…")
    page.fill("#prompt", "Next")
    wait_for(lambda: page.title() and held, 5)
    held[0].abort()
    expect(page.locator("#status")).to_contain_text("Check that tsllm serve is running")
    expect(page.locator("#prompt")).to_have_value("Draft\n\nNext")


def test_each_failure_says_what_to_do_and_then_goes(page):
    status = page.locator("#status")
    for field, good, wrong, message in (
        ("#key", KEY, ["wrong"], "does not accept this API key"),
        ("#key", KEY, [f"“{KEY}”"], "curly quote"),
        ("#max_tokens", "3", ["0", "10e", "-3"], "whole number above 0"),
        ("#temperature", "0,5", ["5", "-1"], "from 0 to 2"),
    ):
        for text in wrong:
            page.fill(field, text)
            send(page, "Hi")
            expect(status).to_contain_text(message)
            expect(page.locator(field)).to_have_attribute("aria-invalid", "true")
        page.fill(field, good)
    page.route(CHAT, lambda route: route.fulfill(status=502, content_type="text/html", body="<h1>Bad</h1>"), times=1)
    send(page, "Hi")
    expect(status).to_contain_text("status 502. Check that the server is up")
    text = luminance(status.evaluate("element => getComputedStyle(element).color"))
    background = luminance(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert (text + 0.05) / (background + 0.05) > 4.5
    with page.expect_request(CHAT) as request:
        page.click("#action")
    assert request.value.post_data_json["temperature"] == 0.5
    expect(status).to_contain_text("3 tokens")
    expect(status).not_to_have_class("error")


def luminance(colour):
    channels = (int(number) / 255 for number in re.findall(r"\d+", colour)[:3])
    linear = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels)
    return sum(weight * value for weight, value in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


@pytest.mark.parametrize(("limit", "why"), [(32600, "that this chat leaves"), (100_000, "whole context is 32,768")])
def test_a_token_limit_that_does_not_fit_is_marked_as_the_cause(page, limit, why):
    talk(page, "word " * 300)
    expect(page.locator(".note")).to_be_in_viewport()
    page.fill("#max_tokens", str(limit))
    page.click("summary")
    send(page, "Again")
    expect(page.locator("#status")).to_contain_text(re.compile(f"The token limit of {limit} .*{why}"))
    expect(page.locator("#max_tokens")).to_have_attribute("aria-invalid", "true")
    expect(page.locator("#max_tokens")).to_be_visible()
    expect(page.locator(".note")).to_be_in_viewport()
    bodies = reply_with(page, "Yes")
    take_step(page, "Clear the limit and send")
    assert (len(bodies[0]["messages"]), "max_tokens" in bodies[0]) == (3, False)
    expect(page.locator("#max_tokens")).to_have_attribute("aria-invalid", "false")


def test_a_full_context_can_be_mended_on_the_page(page):
    reply_with(page, "Yes")
    for text in ("First", "word " * CONTEXT, "Third"):
        talk(page, text)
    page.unroute(CHAT)
    send(page, "Again")
    expect(page.locator("#status")).to_contain_text("no longer fits long's context of 32,768 tokens")
    expect(page.locator("#max_tokens")).to_have_attribute("aria-invalid", "false")
    with page.expect_response(CHAT) as response:
        take_step(page, "Send without the oldest messages")
    sent = [message["content"] for message in response.value.request.post_data_json["messages"]]
    assert (response.value.status, sent) == (200, ["Third", "Yes", "Again"])

    reload(page)
    expect(page.locator("#left-out")).to_contain_text("Not sent to long: the first 4 messages.")
    page.click("#send-all")
    bodies = reply_with(page, "Yes")
    talk(page, "All")
    assert len(bodies[0]["messages"]) == 9


def test_the_history_is_not_blamed_for_a_long_message_or_system_prompt(page):
    talk(page, "First")
    send(page, long := "word " * CONTEXT)
    expect(page.locator("#status")).to_contain_text("This message is too long for long's context")
    assert page.input_value("#prompt") == long
    page.fill("#system", long)
    send(page, "Short")
    expect(page.locator("#status")).to_contain_text("The system prompt leaves no room")
    expect(page.locator("#system")).to_have_attribute("aria-invalid", "true")
    expect(page.locator("#steps")).to_have_text("Try again")


def test_sending_and_stopping(page, gateway):
    page.fill("#max_tokens", "30000")
    page.fill("#temperature", "0")
    page.fill("#prompt", "Go on")
    page.dblclick("#send")
    expect(page.locator("#progress")).to_contain_text("tokens/s")
    expect(page.locator("#status")).to_have_text("Waiting for the reply.")  # which a screen reader reads once
    expect(page.locator("#prompt")).to_be_focused()
    boxes = [control.bounding_box() for control in page.locator("button:visible, input:visible, select, summary").all()]
    assert min(min(box["width"], box["height"]) for box in boxes) >= 44
    page.click("#stop")
    expect(page.locator("#status")).to_have_text("Stopped.")
    expect(page.locator("#prompt")).to_be_focused()
    expect(page.locator(".assistant")).not_to_be_empty()
    wait_for(lambda: gateway.metric("num_requests_running") == 0, 5)


def test_all_of_a_reply_can_be_seen(page):
    reply_with(page, text := "See [1].\n\n[1]: https://x.test/a\n\n| a |\n|---|\n| b | surplus |\n\n\\(x\\)")
    talk(page, "Hi")
    expect(page.locator(".assistant")).to_contain_text("[1]: https://x.test/a")
    page.get_by_text("Plain text").click()
    assert page.inner_text(".assistant") == text


def test_a_refusal_is_named_and_the_message_kept(page):
    for status, error, message in (
        (401, None, "A proxy or the server answered with status 401"),
        (403, {"message": "unless --allowed-origins has them."}, "start the server with --allowed-origins http://127"),
        (408, {"message": "Late."}, "The connection is too slow"),
        (413, None, "a proxy in front of the server refuses that much"),
        (503, None, "A proxy or the server answered with status 503"),
        (200, None, "Something other than tsllm answered"),
    ):
        answer = {"json": {"error": error}} if error else {"body": "<h1>No</h1>", "content_type": "text/html"}
        page.route(CHAT, lambda route, _, status=status, answer=answer: route.fulfill(status=status, **answer))
        send(page, "Hi")
        expect(page.locator("#status")).to_contain_text(message)
        assert page.input_value("#prompt") == "Hi"


@pytest.mark.parametrize("end", ["", 'data: {"error": {"message": "The worker failed."}}\n\n', "data: {\n\n"])
def test_a_broken_reply_can_be_tried_again_and_is_kept(page, end):
    reply_with(page, "Half", end)
    talk(page, "Hi")
    expect(page.locator(".note")).to_have_text("This reply broke off.")
    page.fill("#prompt", "Draft")
    page.route(CHAT, lambda route: route.abort())
    page.click("#action")
    expect(page.locator("#status")).to_contain_text("does not answer")
    reload(page)
    expect(page.locator(".assistant")).to_have_text("Half")
    bodies = reply_with(page, "Whole")
    page.get_by_role("button", name="Retry").press("Enter")
    expect(page.locator(".assistant")).to_have_text(["Half", "Whole"])
    assert (bodies[0]["messages"], page.input_value("#prompt")) == ([{"role": "user", "content": "Hi"}], "Draft")


def test_a_button_keeps_the_focus_when_the_list_of_models_arrives(page):
    reply_with(page, "First")
    talk(page, "Hi")
    retry = page.get_by_role("button", name="Retry")
    retry.focus()
    page.route(MODELS, lambda route: route.fulfill(json={"data": [card("long"), card("new")]}))
    page.evaluate("dispatchEvent(new Event('online'))")
    expect(page.locator("#model option")).to_have_text(["long", "new"])
    expect(retry).to_be_focused()


def test_the_list_of_models_follows_the_server(page):
    cards, bodies = [card("new")], reply_with(page, "Yes")
    page.route(MODELS, lambda route: route.fulfill(json={"data": cards}))
    send(page, "Hi")
    expect(page.locator("#status")).to_have_text("The server no longer has long, so new is selected.")
    take_step(page, "Send to new")
    assert [body["model"] for body in bodies] == ["new"]

    page.route("**/ready", lambda route: route.abort(), times=1)  # a restart, while nobody touches the page
    cards.append(card("newer"))
    expect(page.locator("#model option")).to_have_text(["new", "newer"])


def test_no_message_goes_to_another_model_unannounced(page):
    page.route(CHAT, lambda route: route.abort(), times=1)
    send(page, "Hi")
    expect(page.locator("#status")).to_contain_text("does not answer")
    page.route(MODELS, lambda route: route.fulfill(json={"data": [card("new")]}))
    page.focus("#model")
    expect(page.locator("#model")).to_have_value("new")
    bodies = reply_with(page, "Yes")
    page.click("#action")
    expect(page.locator("#status")).to_have_text("The server no longer has long, so new is selected.")
    assert bodies == []


def test_only_models_that_chat_are_offered(page):
    others = [card("resnet") | {"task": "predict"}, card("vectors") | {"task": "embed"}]
    page.route(MODELS, lambda route: route.fulfill(json={"data": [*others, card("long")]}))
    page.focus("#model")
    expect(page.locator("#model option")).to_have_text(["long"])
