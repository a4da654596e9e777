import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.gateway import KEY
from support.torchserve import wait_for


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_chat_page(gateway):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests, faults = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(gateway.url)
        expect(page.locator("#status")).to_contain_text("API key")
        page.fill("#key", KEY)
        page.fill("#max_tokens", "3")
        page.select_option("#model", "markup")
        page.fill("#prompt", "<i>Hello</i>")
        page.press("#prompt", "Enter")
        expect(page.locator(".assistant")).to_contain_text("<img src=x onerror=alert(1)><b>bold</b>")
        expect(page.locator("#status")).to_contain_text("3 tokens")
        assert page.locator("#log img, #log b, #log i").count() == 0

        page.click("#clear")
        page.select_option("#model", "long")
        page.fill("#max_tokens", "30000")
        page.fill("#temperature", "0")
        page.fill("#prompt", "Go on")
        page.click("#send")
        expect(page.locator("#status")).to_contain_text("tokens/s")
        page.click("#stop")
        expect(page.locator("#status")).to_have_text("Stopped.")
        expect(page.locator(".assistant")).not_to_be_empty()
        wait_for(lambda: gateway.metric("num_requests_running") == 0, 5)

        page.fill("#max_tokens", "99999")
        page.fill("#prompt", "Too much")
        page.click("#send")
        expect(page.locator("#status")).to_contain_text("maximum context length")
        expect(page.locator("#prompt")).to_have_value("Too much")
    assert faults == []
    assert all(url.startswith(gateway.url) for url in requests)
