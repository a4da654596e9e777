"""Drives the chat page in Chromium. Failures that a healthy server does not give are made by intercepting requests."""

import io
import json
import re

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from support.gateway import KEY

CHAT = "**/v1/chat/completions"
MODELS = "**/v1/models"
CONTEXT = 32768  # of the model `long`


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
