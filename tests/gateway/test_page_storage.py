"""What the chat page keeps: over reloads, between tabs, and when storage is full or off."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from support.gateway import KEY
from support.page import (
    CHAT,
    asks_before_closing,
    attach,
    listed,
    new_tab,
    photo,
    pictures_in,
    reload,
    reply_with,
    send,
    talk,
)

# As Chromium behaves when a site may store no data.
STORAGE_OFF = """
const refuse = () => { throw new DOMException("Access is denied.", "SecurityError"); };
for (const name of ["localStorage", "sessionStorage"]) Object.defineProperty(window, name, { get: refuse });
indexedDB.open = refuse;
"""
DATABASE_OFF = """indexedDB.open = () => { throw new DOMException("Internal error.", "UnknownError"); };"""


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
