"""The chat page, in Chromium. Failures that a healthy server does not give are made by intercepting its requests."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.gateway import KEY
from support.torchserve import wait_for

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
CHAT = "**/v1/chat/completions"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, gateway):
    """With the key entered, in dark mode, on a phone's screen."""
    options = {"color_scheme": "dark", "viewport": {"width": 390, "height": 800}}
    with browser.new_context(**options, permissions=["clipboard-read", "clipboard-write"]) as context:
        page, requests, faults = context.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(gateway.url)
        expect(page.locator("#status")).to_contain_text("Enter the server's API key")
        page.fill("#key", KEY)
        page.fill("#max_tokens", "3")
        page.select_option("#model", "long")
        yield page
    assert faults == []
    assert all(url.startswith(gateway.url) for url in requests)


def send(page, text):
    page.fill("#prompt", text)
    page.press("#prompt", "Enter")


def reply_with(page, content):
    chunk = {"choices": [{"delta": {"content": content}, "finish_reason": "stop"}]}
    page.route(CHAT, lambda route: route.fulfill(body=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"))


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


def test_a_full_context_can_be_mended_on_the_page(page):
    send(page, "word " * 300)
    expect(page.locator("#status")).to_contain_text("3 tokens")
    expect(page.locator(".note")).to_be_in_viewport()
    page.fill("#max_tokens", "32600")
    send(page, "Again")
    expect(page.locator("#status")).to_contain_text("no longer fits")
    with page.expect_response(CHAT) as response:
        page.get_by_text("Send without the oldest messages").click()
    assert (response.value.status, len(response.value.request.post_data_json["messages"])) == (200, 1)
    page.click("#stop")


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
