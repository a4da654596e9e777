"""The chat page, in Chromium. Failures that a healthy server does not give are made by intercepting its requests."""

import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from support.gateway import KEY
from support.torchserve import wait_for
from tsllm.protocols.body import MAX_BODY_BYTES

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
CHAT = "**/v1/chat/completions"
MODELS = "**/v1/models"
CONTEXT = 32768  # of the model `long`

# As Chromium behaves when a site may store no data.
STORAGE_OFF = """
const refuse = () => { throw new DOMException("Access is denied.", "SecurityError"); };
for (const name of ["localStorage", "sessionStorage"]) Object.defineProperty(window, name, { get: refuse });
indexedDB.open = refuse;
"""
DATABASE_OFF = """indexedDB.open = () => { throw new DOMException("Internal error.", "UnknownError"); };"""
SLOW_READING = """() => {
    const read = createImageBitmap, held = new Promise((resolve) => (window.finishReading = resolve));
    window.createImageBitmap = (file) => held.then(() => read(file));
}"""


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)  # for a busy machine
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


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


def send(page, text):
    page.fill("#prompt", text)
    page.press("#prompt", "Enter")


def reply_with(page, content, end="data: [DONE]\n\n"):
    """Returns the list that the requests' bodies are added to."""
    chunk, bodies = {"choices": [{"delta": {"content": content}, "finish_reason": "stop"}]}, []

    def answer(route):
        bodies.append(route.request.post_data_json)
        route.fulfill(body=f"data: {json.dumps(chunk)}\n\n{end}")

    page.route(CHAT, answer)
    return bodies


def settled(page):
    expect(page.locator("#log")).to_have_attribute("aria-busy", "false")


def talk(page, text):
    count = page.locator(".user").count()
    send(page, text)
    expect(page.locator(".user")).to_have_count(count + 1)
    settled(page)


def take_step(page, label):
    page.locator("#steps").get_by_text(label).click()
    expect(page.locator("#status")).to_contain_text(re.compile("Done|cut off"))


def reload(page):
    page.reload()
    settled(page)


def new_tab(page, key=KEY):
    tab = page.context.new_page()
    tab.add_init_script(f"sessionStorage.tsllmKey = '{key}'")
    tab.goto(page.url)
    settled(tab)
    return tab


def listed(page):
    """The titles and details under Chats."""
    page.click("#show-chats")
    expect(page.locator("#chats")).to_be_visible()
    rows = page.locator("#chat-list .open").all_inner_texts()
    page.keyboard.press("Escape")
    return rows


def card(name, max_images=0):
    return {"id": name, "task": "generate", "max_model_len": CONTEXT, "max_images": max_images}


@pytest.fixture
def seeing(page):
    """The page, on a model that takes eight pictures. Gives the bodies of its requests."""
    page.context.route(MODELS, lambda route: route.fulfill(json={"data": [card("long"), card("eyes", 8)]}))
    page.focus("#model")
    page.select_option("#model", "eyes")
    return reply_with(page, "I see.")


def photo(name="photo.jpg", size=(64, 48)):
    """At 1,536 by 1,152 it takes over 1 MB in a request, as a detailed photo does."""
    pixels, file = np.random.default_rng(list(name.encode())).integers(0, 256, (*size[::-1], 3), np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG")
    return {"name": name, "mimeType": "image/jpeg", "buffer": file.getvalue()}


def attach(page, *files):
    page.set_input_files("#file", files)
    expect(page.locator("#pictures img")).to_have_count(len(files))


def pictures_in(body):
    parts = [part for each in body["messages"] if isinstance(each["content"], list) for part in each["content"]]
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


def asks_before_closing(page):
    return not page.evaluate("dispatchEvent(new Event('beforeunload', { cancelable: true }))")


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


def test_a_reload_in_mid_reply_keeps_what_has_come(page):
    page.route(CHAT, lambda route: None, times=1)
    with page.expect_request(CHAT):
        page.fill("#max_tokens", "30000")
        page.fill("#temperature", "0")
        send(page, "Go on")
    reload(page)
    assert page.input_value("#prompt") == "Go on"
    expect(page.locator("#model")).to_have_value("long")
    page.press("#prompt", "Enter")
    expect(page.locator(".assistant")).not_to_be_empty()
    seen = page.evaluate("() => (location.reload(), document.querySelector('.assistant').textContent)")
    expect(page.get_by_role("button", name="Retry")).to_be_visible()
    assert len(page.text_content(".assistant")) >= len(seen) > 0
    assert len(listed(page)) == 1


def test_what_is_typed_as_the_page_closes_is_kept_and_an_older_backup_does_not_replace_it(page):
    type_and_leave = """(text) => {
        Object.assign(document.getElementById("prompt"), { value: text }).dispatchEvent(new Event("input"));
        dispatchEvent(new Event("pagehide"));
        return { ...localStorage };
    }"""
    page.evaluate("() => void (IDBDatabase.prototype.transaction = () => { throw new Error('Closing.'); })")
    page.evaluate(type_and_leave, "Last words")
    reload(page)
    assert (page.input_value("#prompt"), page.evaluate("localStorage.length")) == ("Last words", 0)

    older = page.evaluate(type_and_leave, "Old")
    page.fill("#prompt", "New")
    assert len(listed(page)) == 1
    page.evaluate("(older) => void Object.assign(localStorage, older)", older)  # as a crash would leave it
    reload(page)
    assert (page.input_value("#prompt"), len(listed(page))) == ("New", 1)


def test_an_idle_tab_writes_nothing(page):
    talk(page, "First")
    idle = new_tab(page)
    expect(idle.locator(".user")).to_have_text("First")
    talk(page, "Second")
    idle.goto(f"{page.url}health")  # unlike close(), this waits for the page's last handlers
    last = new_tab(page)
    expect(last.locator(".user")).to_have_text(["First", "Second"])
    assert len(listed(last)) == 1


def test_two_tabs_that_change_one_chat_both_keep_theirs(page):
    talk(page, "First")
    other = new_tab(page)
    talk(page, "Here")
    talk(other, "There")
    expect(other.locator("#saving")).to_contain_text("goes on with a copy")
    for tab, text in ((page, "Here"), (other, "There")):
        reload(tab)
        expect(tab.locator(".user")).to_have_text(["First", text])

    page.fill("#prompt", "My draft")
    assert len(listed(page)) == 2
    third = new_tab(page)
    expect(third.locator("#prompt")).to_have_value("My draft")
    third.fill("#prompt", "Another")
    expect(page.locator("#saving")).to_contain_text("goes on with a copy")
    for tab, text in ((page, "My draft"), (third, "Another")):
        reload(tab)
        assert tab.input_value("#prompt") == text


def test_every_chat_is_kept_until_it_is_deleted(page):
    for text in ("One", "<b>Two</b>", "Three"):
        talk(page, text)
        page.click("#clear")
        expect(page.locator(".user")).to_have_count(0)
    reload(page)
    assert [row.split("\n")[0] for row in listed(page)] == ["Three", "<b>Two</b>", "One"]
    page.press("#show-chats", "Enter")
    for title in ("Three", "One"):
        page.get_by_label(f"Delete {title}").press("Enter")
        expect(page.get_by_label(f"Undo deleting {title}")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#chat-list .open").last).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator(".user")).to_have_text("One")
    expect(page.locator("#prompt")).to_be_focused()
    assert len(listed(new_tab(page))) == 2


@pytest.mark.parametrize("script", ["", DATABASE_OFF], ids=["database", "no database"])
def test_chats_of_the_first_format_open_whole(page, seeing, script):
    attach(page, photo())
    url = page.get_attribute("#pictures img", "src")
    reply = {"role": "assistant", "content": "Yes", "thinking": "Hm", "note": ""}
    state = {
        "messages": [
            {"role": "user", "content": "Old", "pictures": [], "isForgotten": True},
            reply | {"isForgotten": True},
            {"role": "user", "content": "Look", "pictures": [url]},
            reply,
        ],
        "cleared": [{"role": "user", "content": "Before"}, reply],
        "model": "eyes",
        "fields": {"prompt": "Draft", "system": "Be brief", "temperature": "0.2", "max_tokens": "9"},
        "pictures": [url],
    }
    page.evaluate("text => localStorage.tsllm = sessionStorage.tsllm = text", json.dumps(state))
    page.add_init_script(script)
    for draft in ("Draft", "Edited"):
        reload(page)
        expect(page.locator(".user")).to_have_text(["Old", "Look"])
        values = [page.input_value(f"#{name}") for name in state["fields"]]
        assert values == [draft, "Be brief", "0.2", "9"]
        page.fill("#prompt", "Edited")
    assert [row.split("\n")[0] for row in listed(page) if not row.startswith("Pictures")] == ["Old", "Before"]
    assert page.evaluate("'tsllm' in localStorage") == bool(script)
    talk(page, "More")
    assert (seeing[0]["model"], len(seeing[0]["messages"]), pictures_in(seeing[0])) == ("eyes", 4, [url, url])


def test_with_storage_off_the_page_works_and_says_so(page):
    page.add_init_script(STORAGE_OFF)
    reload(page)
    page.fill("#key", KEY)
    reply_with(page, "Yes")
    talk(page, "First")
    expect(page.locator("#saving")).to_contain_text("storage is off or failing, so closing this page would lose this")
    assert asks_before_closing(page)
    page.click("#clear")
    page.click("#undo")
    with page.expect_download() as download:
        page.click("#download")
    assert Path(download.value.path()).read_text() == "## You\n\nFirst\n\n## Reply\n\nYes\n"


def test_full_storage_keeps_the_text_and_can_be_freed(page, seeing, gateway):
    devtools, site = page.context.new_cdp_session(page), {"origin": gateway.url}
    devtools.send("Storage.overrideQuotaForOrigin", site | {"quotaSize": 2_000_000})
    devtools.send("Storage.clearDataForOrigin", site | {"storageTypes": "indexeddb"})  # which knew the old quota
    attach(page, photo("a.jpg", (1536, 1152)))
    talk(page, "Old")
    page.click("#clear")
    expect(page.locator(".user")).to_have_count(0)
    attach(page, photo("b.jpg", (1536, 1152)))
    talk(page, "New")
    expect(page.locator("#saving")).to_contain_text("storage is full, so closing this page would lose pictures of")
    assert asks_before_closing(page)

    other = new_tab(page)
    expect(other.locator(".user")).to_have_text("b.jpg was not saved.New")
    send(other, "More")
    expect(other.locator("#status")).to_contain_text("had not saved 1 picture")
    other.close()

    page.click("#show-chats")
    page.get_by_label("Delete Old").click()
    expect(page.locator("#saving-text")).to_be_empty()
    assert not asks_before_closing(page)
    reload(page)
    expect(page.locator(".user img")).to_have_count(1)


def test_eight_photos_are_saved_and_sent(page, seeing):
    attach(page, *(photo(f"{number}.jpg", (1536, 1152)) for number in range(8)))
    with page.expect_request(CHAT) as request:
        send(page, "Look")
    expect(page.locator(".note")).to_contain_text("sent in lower quality")
    assert len(set(pictures_in(seeing[0]))) == 8
    assert len(request.value.post_data_buffer) <= MAX_BODY_BYTES
    assert page.evaluate("import('./static/api.js').then((api) => api.MAX_BODY_BYTES)") == MAX_BODY_BYTES
    page.fill("#prompt", "Later text")
    reload(page)
    expect(page.locator(".user img")).to_have_count(8)
    assert (page.input_value("#prompt"), page.inner_text("#saving-text")) == ("Later text", "")


def test_pictures_are_shrunk_for_a_proxy_that_takes_less(page, seeing):
    page.route(CHAT, lambda route: route.fulfill(status=413, body="Too large"), times=1)
    attach(page, photo(size=(1536, 1152)))
    url = page.get_attribute("#pictures img", "src")
    send(page, "Look")
    take_step(page, "Send with smaller pictures")
    assert len(pictures_in(seeing[0])[0]) < len(url) / 2
    assert page.get_attribute(".user img", "src") == url


def test_send_waits_for_a_picture_that_is_being_read(page, seeing):
    page.evaluate(SLOW_READING)
    page.set_input_files("#file", photo())
    send(page, "Look")
    expect(page.locator(".user")).to_contain_text("Reading photo.jpg")
    assert asks_before_closing(page)
    page.click("#stop")
    expect(page.locator("#prompt")).to_have_value("Look")
    page.click("#send")
    page.evaluate("finishReading()")
    expect(page.locator("#status")).to_have_text("Done.")
    assert [len(pictures_in(body)) for body in seeing] == [1]


def test_a_file_that_cannot_be_read_is_named_and_the_others_are_kept(page, seeing):
    page.set_input_files("#file", [photo("a.jpg"), photo("b.heic") | {"buffer": b"ftypheic"}, photo("c.jpg")])
    send(page, "Look")
    expect(page.locator("#status")).to_contain_text("The message was not sent. b.heic is not a picture")
    take_step(page, "Send without what cannot be read")
    assert [len(pictures_in(body)) for body in seeing] == [2]


def test_a_picture_that_is_pasted_with_text_is_offered(page, seeing):
    paste = """(bytes) => {
        const clipboardData = new DataTransfer();
        clipboardData.setData("text/plain", "a.jpg");
        clipboardData.items.add(new File([new Uint8Array(bytes)], "a.jpg"));
        document.getElementById("prompt").dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
    }"""
    page.evaluate(paste, list(photo()["buffer"]))
    page.get_by_text("Attach it").click()
    expect(page.locator("#pictures img")).to_have_count(1)


def test_pictures_that_a_model_does_not_take_are_left_out_only_for_it(page, seeing):
    attach(page, *(photo(f"{number}.jpg") for number in range(8)))
    talk(page, "Look")
    page.select_option("#model", "long")
    page.unroute(CHAT)
    send(page, "And now?")
    expect(page.locator("#status")).to_have_text("long takes no pictures, and this chat has 8.")
    expect(page.locator("#steps")).to_contain_text("Send to eyes")
    take_step(page, "Send without the pictures")
    expect(page.locator("#left-out")).to_contain_text("Not sent to long: 8 pictures.")

    page.select_option("#model", "eyes")
    bodies = reply_with(page, "I see.")
    talk(page, "Again")
    assert pictures_in(bodies[0]) == pictures_in(seeing[0])
    attach(page, photo())
    send(page, "A ninth")
    expect(page.locator("#status")).to_have_text("eyes takes up to 8 pictures in a chat, and this chat has 9.")
    take_step(page, "Send without the oldest picture")
    assert pictures_in(bodies[1])[:-1] == pictures_in(seeing[0])[1:]
    expect(page.locator(".user img")).to_have_count(9)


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
