import gc
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from support import probe
from support.dialects import XML_TEMPLATE
from support.gateway import ADMIN_KEY, KEY, serving
from support.models import save_tiny
from support.page import MODELS, card, reply_with
from tsllm.archive.builder import Build, Recipe
from tsllm.settings import Settings

WITHOUT_GPU = ["--disable-gpu", "--disable-software-rasterizer"]  # emulating one slows every new page
HOOKS = """
from tsllm.handlers import TextHandler

class Markup(TextHandler):
    def edit_reply(self, reply):
        if reply.startswith("!!"):
            raise KeyError("no shouting")
        return "<img src=x onerror=alert(1)><b>bold</b>\\x1b[2J"
"""


@pytest.fixture(scope="package")
def gateway(tmp_path_factory):
    """`long` has two slots and room for two more to wait. `markup` always says the same. `agent` follows a script."""
    folder = tmp_path_factory.mktemp("gateway")
    save_tiny(folder / "model", tokenizer=True, tie_word_embeddings=True, max_position_embeddings=32768)
    (folder / "hooks.py").write_text(HOOKS)
    (folder / "key").write_text(f"\ufeff{KEY}\r\n")
    archives = [
        Build(
            Recipe(str(folder / "model"), name, store=folder, handler=handler, settings=Settings.parse(settings))
        ).write()
        for name, handler, settings in (
            ("long", "text", {"max_num_seqs": 2}),
            ("markup", str(folder / "hooks.py"), {}),
            ("agent", str(Path(__file__).with_name("scripted_handler.py")), {"chat_template": XML_TEMPLATE}),
            ("probe", probe.HANDLER, probe.SETTINGS),
        )
    ]
    options = "--max-waiting", "2", "--allowed-origins", "https://a.test:443/,http://b.test", "--store", folder
    with serving(folder, *archives, *options, TSLLM_API_KEY_FILE="key", TSLLM_ADMIN_KEY=ADMIN_KEY) as running:
        yield running
    assert KEY not in running.log and ADMIN_KEY not in running.log


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    expect.set_options(timeout=30_000)  # for a busy machine
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=WITHOUT_GPU)


@pytest.fixture
def page(browser, gateway):
    """With the key entered, in dark mode, on a phone's screen."""
    options = {"color_scheme": "dark", "viewport": {"width": 390, "height": 800}}
    with browser.new_context(**options, permissions=["clipboard-read", "clipboard-write"]) as context:
        page, requests, faults = context.new_page(), [], []
        context.on("request", lambda request: requests.append(request.url))
        context.on("weberror", lambda error: faults.append(error.error))
        page.goto(gateway.url)
        expect(page.locator("#status")).to_contain_text("Enter the server's API key")
        page.fill("#key", KEY)
        page.fill("#max_tokens", "3")
        page.select_option("#model", "long")
        yield page
    assert faults == []
    assert all(url.removeprefix("blob:").startswith(gateway.url) for url in requests)


@pytest.fixture
def seeing(page):
    """The page, on a model that takes eight pictures. Gives the bodies of its requests."""
    page.context.route(MODELS, lambda route: route.fulfill(json={"data": [card("long"), card("eyes", 8)]}))
    page.focus("#model")
    page.select_option("#model", "eyes")
    return reply_with(page, "I see.")


@pytest.fixture(autouse=True, scope="module")
def no_dropped_clients():
    """An async OpenAI client that an agent library has dropped closes itself on whichever loop is running then."""
    gc.collect()
