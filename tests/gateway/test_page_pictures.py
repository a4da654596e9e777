"""Pictures on the chat page."""

from playwright.sync_api import expect

from support.page import (
    CHAT,
    asks_before_closing,
    attach,
    photo,
    pictures_in,
    reload,
    reply_with,
    send,
    take_step,
    talk,
)
from tsllm.protocols.http.body import MAX_BODY_BYTES

SLOW_READING = """() => {
    const read = createImageBitmap, held = new Promise((resolve) => (window.finishReading = resolve));
    window.createImageBitmap = (file) => held.then(() => read(file));
}"""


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
