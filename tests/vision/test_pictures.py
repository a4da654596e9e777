"""Images as people send them, and the limits on them."""

import base64
import contextlib
import functools
import http.server
import io
import json
import struct
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageCms

from support.pictures import FLAG, plain_webp
from support.replies import answer
from support.torchserve import wait_for
from support.vision_models import asking, data_url, encoded, noise, save_vision_model
from tsllm import LLM, SamplingParams
from tsllm.errors import RequestError
from tsllm.native.objects import NativeModel
from tsllm.protocols.hooks import Hooks
from tsllm.protocols.http.body import Call
from tsllm.protocols.served import Served
from tsllm.protocols.service import TextService
from tsllm.text.templates.images import ImagePart
from tsllm.vision import decoder, encoder, urls
from tsllm.vision.decoder import ImageDecoder
from tsllm.vision.native import layers
from tsllm.vision.pictures import Picture
from tsllm.work.cancellation import RequestCancelled, Work

DECODER = ImageDecoder()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_vision_model(made := tmp_path_factory.mktemp("vision"), "qwen2_vl")
    return made


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, limit_mm_per_prompt={"image": 3})


def service(llm):
    return TextService(Served(llm.model, llm.settings, "llm", "1.0", Hooks()))


def shown(source, hosts=()):
    return np.asarray(Picture(ImagePart(source, "here"), hosts).pixels(DECODER, has_room=False)).astype(int)


def chat_with(*urls, **options):
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **options}


def opened(llm, body):
    """As a handler opens it. Gives the reply and the work that is postponed."""
    work, call = Work(), Call({"body": body}, "v1/chat/completions", "application/json")
    work.postponed = []
    return work.run(lambda: service(llm).open(call)), work


def png_that_claims(width, height):
    data = bytearray(encoded(noise(2, 2)))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("mode", "form"),
    [
        ("RGB", "JPEG"),
        ("CMYK", "JPEG"),
        ("RGB", "WEBP"),
        ("RGBA", "WEBP"),
        ("RGBA", "PNG"),
        ("P", "GIF"),
        ("RGB", "BMP"),
        ("RGB", "AVIF"),
        ("RGBA", "AVIF"),
    ],
)
def test_each_format_reads_as_a_viewer_shows_it(mode, form):
    image = FLAG.quantize() if mode == "P" else FLAG.convert(mode)
    assert np.abs(shown(data_url(encoded(image, form))) - np.asarray(FLAG)).mean() < 4


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "AVIF"])
@pytest.mark.parametrize(
    ("orientation", "stored"), [(6, "ROTATE_90"), (8, "ROTATE_270"), (3, "ROTATE_180"), (2, "FLIP_LEFT_RIGHT")]
)
def test_a_photo_is_turned_upright(orientation, stored, form):
    (exif := Image.Exif())[0x0112] = orientation
    data = encoded(FLAG.transpose(Image.Transpose[stored]), form, exif=exif)
    for source in (data, Image.open(io.BytesIO(data))):
        assert np.abs(shown(source) - np.asarray(FLAG)).mean() < 4


def test_transparency_is_white_and_sixteen_bits_are_scaled():
    assert shown(encoded(Image.new("RGBA", (2, 2), (0, 0, 0, 0))))[0, 0].tolist() == [255] * 3
    assert shown(encoded(Image.new("LA", (2, 2), (0, 128))))[0, 0].tolist() == [127] * 3
    assert shown(encoded(Image.new("P", (2, 2), 0), transparency=0))[0, 0].tolist() == [255] * 3
    assert shown(encoded(Image.fromarray(np.full((2, 2), 0x8080, np.uint16))))[0, 0].tolist() == [128] * 3
    keyed = encoded(Image.fromarray(np.array([[0x8080, 0x4040, 0x4041]], np.uint16)), transparency=0x4040)
    assert shown(keyed)[0, :, 0].tolist() == [128, 255, 64]


def test_a_colour_profile_is_applied_and_a_damaged_one_passed_over():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"****").replace(b"bXYZ", b"rXYZ").replace(b"****", b"bXYZ")
    assert np.abs(shown(encoded(FLAG, icc_profile=swapped)) - np.asarray(FLAG)[..., ::-1]).max() <= 2
    np.testing.assert_array_equal(shown(encoded(FLAG, icc_profile=b"junk")), FLAG)


def test_base64_as_clients_write_it(tmp_path, monkeypatch):
    monkeypatch.setattr(urls, "_PIECE_CHARACTERS", 37)
    data = encoded(noise(9, 9))
    plain = base64.b64encode(data).decode()
    (tmp_path / "a.png").write_bytes(data)
    spellings = (
        plain.rstrip("="),
        base64.encodebytes(data).decode(),
        base64.urlsafe_b64encode(data).decode(),
        plain.replace("+", "%2B"),
    )
    for source in (*(f"DATA:image/jpeg;charset=x;base64,{text}" for text in spellings), tmp_path / "a.png"):
        np.testing.assert_array_equal(shown(source), noise(9, 9))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (data_url(png_that_claims(300_000, 1)), "has 300000 x 1 pixels, and the limit is 268435456 in all and 262144"),
        (data_url(png_that_claims(16_385, 16_384)), "over the limit of 268435456 pixels for PNG"),
        (data_url(png_that_claims(30_000, 30_000)), "over the limit of 268435456 pixels for PNG"),
        (data_url(plain_webp(8193, 8192)), "over the limit of 67108864 pixels for WEBP"),
        (data_url(b"<svg/>"), "is not a JPEG, PNG, WEBP, AVIF, GIF, BMP file"),
        (data_url(encoded(FLAG, "TIFF")), "is not a JPEG.* but TIFF"),
        (data_url(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"), "is not a JPEG.* but HEIC"),
        (data_url(encoded(FLAG, "JPEG")[:40]), "cannot be used"),
        ("data:image/png,abc", "is not a data URL of the form"),
        ("data:image/png;base64,é", "is not a data URL of the form"),
        ("file:///picture.png", "neither a data URL nor one of http"),
        ("picture.png", "neither a data URL nor one of http"),
        (7, "is 7, not a URL"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_image_is_refused_before_any_is_decoded(url, message, llm, monkeypatch):
    monkeypatch.delattr(Picture, "pixels")
    with pytest.raises(RequestError, match=rf"The image in messages\.0\.content\.1 .*{message}") as caught:
        answer(llm, service(llm), chat_with(data_url(noise(5, 5)), url), "v1/chat/completions")
    assert caught.value.status == 400


def test_other_limits_are_met_before_the_tower_runs(llm, folder):
    before, short = llm.model.image_encoder.num_encoded, LLM(folder, max_model_len=60)
    for model, body, message in (
        (llm, chat_with(*[data_url(FLAG)] * 4), "has 4 images, and this server's limit_mm_per_prompt is 3"),
        (llm, chat_with(data_url(encoded(noise(60, 60))[:50])), "cannot be used: .*truncated"),
        (llm, chat_with(data_url(noise(8, 9)), max_tokens=1 << 20), "maximum context length"),
        (short, chat_with(data_url(noise(64, 64))), "maximum context length is 60"),
    ):
        with pytest.raises(RequestError, match=message):
            opened(model, body)
    counted = json.loads(
        answer(llm, service(llm), {"messages": chat_with(data_url(noise(32, 24)))["messages"]}, "tokenize")
    )
    assert counted["tokens"].count(3) == 12
    assert (llm.model.image_encoder.num_encoded, short.model.image_encoder.num_encoded) == (before, 0)
    with pytest.raises(RequestError, match="over the limit of 128 MiB"):
        shown(bytes(urls.MAX_IMAGE_BYTES + 1))
    with pytest.raises(RequestError, match="would cut a prompt with images"):
        answer(llm, service(llm), chat_with(data_url(FLAG), truncate_prompt_tokens=9), "v1/chat/completions")


def test_a_users_text_that_spells_an_image_stays_text(llm):
    prompt = llm.encode_chat([asking("Is <image> a tag? \ufffc7\ufffc", noise(32, 24))])
    assert prompt.count(3) == 12 == sum(image.end - image.start for image in prompt.mm_embeddings)


def test_the_images_of_tools_results_keep_to_their_results(llm):
    def result(name, image):
        source = {"type": "base64", "data": data_url(image).partition(",")[2]}
        return {"type": "tool_result", "tool_use_id": name, "content": [{"type": "image", "source": source}]}

    calls = [{"type": "tool_use", "id": name, "name": "look", "input": {}} for name in "ab"]
    messages = [
        {"role": "user", "content": "Look twice."},
        {"role": "assistant", "content": calls},
        {"role": "user", "content": [result("b", noise(32, 24)), result("a", noise(16, 16))]},
    ]
    (generation,) = (
        service(llm)
        .open(Call({"body": {"messages": messages, "max_tokens": 1}}, "v1/messages", "application/json"))
        .generations
    )
    assert [image.end - image.start for image in generation.mm_embeddings] == [4, 12]
    assert [generation.tokens[image.start - 1] for image in generation.mm_embeddings] == [8, 8]  # <|vision_start|>


def test_text_and_known_images_are_served_while_the_tower_runs(llm, monkeypatch):
    tower, started, may_end = llm.model.image_encoder._tower, threading.Event(), threading.Event()
    known, params = [asking(FLAG)], SamplingParams(max_tokens=4, ignore_eos=True)
    llm.encode_chat(known)
    monkeypatch.setattr(
        tower, "embed", lambda inputs, embed=tower.embed: (started.set(), may_end.wait(30), embed(inputs))[2]
    )
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(llm.chat, [asking(noise(30, 30, 5))], params)
        assert started.wait(30)
        assert [len(each.token_ids) for each in llm.chat([known, [asking("Hi")]], params)] == [4, 4]
        assert not slow.done()
        may_end.set()
        assert len(slow.result()[0].token_ids) == 4


@contextlib.contextmanager
def picture_host():
    """Gives its host and the paths that it was asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            kind, _, rest = self.path[1:].partition("/")
            self.send_response({"to": 302, "missing": 404}.get(kind, 200))
            self.send_header("Location", f"http://{rest}")
            if kind == "cut":
                self.send_header("Content-Length", "99999")
            with contextlib.suppress(OSError):
                while kind == "dripping":
                    self.flush_headers()
                    self.wfile.write(b"x")
                    time.sleep(0.02)
                self.end_headers()
            with contextlib.suppress(OSError):
                while kind == "endless":
                    self.wfile.write(bytes(1 << 20))
                self.wfile.write(encoded(FLAG))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_only_listed_hosts_are_fetched_from(llm, folder, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with picture_host() as (listed, _), picture_host() as (other, asked):
        for url in (f"http://{listed}/a.png", f"http://{listed}/to/{listed}/a.png"):
            np.testing.assert_array_equal(shown(url, [listed]), FLAG)
        allowing = LLM(folder, allowed_media_domains=listed)
        assert (
            json.loads(answer(allowing, service(allowing), chat_with(f"http://{listed}/a.png"), "v1/chat/completions"))[
                "usage"
            ]["prompt_tokens"]
            > 32
        )
        for url, message in (
            (f"http://{other}/a.png", "not in this server's allowed_media_domains"),
            (f"http://{listed}@{other}/a.png", "not in this server's allowed_media_domains"),
            (f"http://{listed}/to/{other}/a.png", "not in this server's allowed_media_domains"),
            (f"http://{listed}/missing", "status 404"),
            (f"http://{listed}/endless", "over the limit of 128 MiB"),
            (f"http://{listed}/cut", "IncompleteRead"),
        ):
            with pytest.raises(RequestError, match=message):
                shown(url, [listed, "127.0.0.1"])
        with pytest.raises(RequestError, match="Send it as a data URL"):
            answer(llm, service(llm), chat_with(f"http://{other}/a.png"), "v1/chat/completions")
        assert asked == []


def test_a_fetch_ends_with_its_request_or_its_time(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with picture_host() as (listed, asked), ThreadPoolExecutor(1) as pool:
        fetching = pool.submit((work := Work()).run, lambda: shown(f"http://{listed}/dripping", [listed]))
        wait_for(lambda: asked)
        assert work.stage == "fetch"
        work.cancel()
        assert isinstance(fetching.exception(urls.FETCH_SECONDS / 2), RequestCancelled)
        monkeypatch.setattr(urls, "FETCH_SECONDS", 0.2)
        with pytest.raises(RequestError, match=r"could not be fetched .* within 0\.2 s"):
            shown(f"http://{listed}/dripping", [listed])


@pytest.mark.parametrize("held_bytes", [0, 1 << 27])
def test_a_postponed_tower_gives_the_same_embeddings(llm, held_bytes, monkeypatch):
    monkeypatch.setattr(encoder, "_MOST_HELD_BYTES", held_bytes)
    monkeypatch.setattr(encoder, "image_cache_bytes", lambda settings: 0)
    images, body = llm.model.image_encoder, chat_with(*(data_url(noise(40, 30, seed)) for seed in (1, 2, 1)))
    before = images.num_encoded
    reply, work = opened(llm, body)
    assert images.num_encoded == before
    for function in work.postponed:
        function()
    assert images.num_encoded == before + 2
    for late, at_once in zip(
        reply.generations[0].mm_embeddings, llm.encode_chat(body["messages"]).mm_embeddings, strict=True
    ):
        np.testing.assert_array_equal(late.embeddings[3 : late.end - late.start], at_once.embeddings[3:])


@pytest.mark.parametrize("runner", ["native", "reference"])
def test_a_cancelled_request_stops_the_tower_and_leaves_its_queue(runner, folder, monkeypatch):
    llm, started, may_go = LLM(folder, runner=runner), threading.Event(), threading.Event()
    images = llm.model.image_encoder

    def pause(*_):
        started.set()
        may_go.wait(60)

    if runner == "native":
        run = NativeModel.run_blocks
        monkeypatch.setattr(NativeModel, "run_blocks", lambda *given: (pause(), run(*given)))
        monkeypatch.setattr(layers, "STEP_ROWS", 16)
    else:
        images._tower._model.base_model.visual.patch_embed.register_forward_hook(pause)
    works, before = [Work() for _ in range(3)], images.num_encoded
    with ThreadPoolExecutor(3) as pool:
        runs = []
        for seed, work in enumerate(works):
            runs.append(pool.submit(work.run, functools.partial(llm.encode_chat, [asking(noise(31, 31, seed))])))
            wait_for(lambda work=work: started.is_set() and work.stage == "tower")
        works[1].cancel()
        assert isinstance(runs[1].exception(30), RequestCancelled)
        works[0].cancel()
        may_go.set()
        assert isinstance(runs[0].exception(30), RequestCancelled) and runs[2].result().mm_embeddings
    assert images.num_encoded == before + 1


def test_a_tower_takes_memory_beyond_the_plan_only_if_it_is_free(llm, monkeypatch):
    monkeypatch.setattr(encoder, "_TOWER_BYTES", 0)
    assert llm.encode_chat([asking(noise(41, 41))]).mm_embeddings
    monkeypatch.setattr(llm.model.image_encoder._tower, "host_bytes", lambda inputs: 1 << 48)
    with pytest.raises(RequestError, match=r"needs about \d+ MiB more .* mm_processor_kwargs"):
        opened(llm, chat_with(data_url(noise(42, 42))))


def test_an_image_that_needs_the_towers_memory_gets_it(llm, monkeypatch):
    monkeypatch.setattr(decoder, "USUAL_BYTES", 64 << 20)
    assert llm.encode_chat([asking(plain_webp(2200, 2200), FLAG)]).mm_embeddings


@pytest.mark.parametrize("family", ["idefics3", "llava", "gemma3", "gemma4", "qwen2_vl"])
def test_every_processor_takes_every_shape(family, tmp_path):
    save_vision_model(tmp_path, family)
    with LLM(tmp_path) as llm:
        for size in ((1, 1), (3, 3), (40, 1), (1, 40), (40, 3), (900, 2), (1, 30_000)):
            assert llm.encode_chat([asking(noise(*size))]).mm_embeddings, size
