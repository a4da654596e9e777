"""Who gets in: keys while the server runs, the admin key, and pages of other sites."""

import asyncio
import os

import pytest
from aiohttp.test_utils import make_mocked_request

from support.fake_archives import fake_ordinary_archive
from support.fake_gateway import ADMIN_KEY, KEY
from support.fake_worker import FakeBackend, reply
from support.front import BOBS_KEY, CHAT, front
from support.virtual_clock import on_virtual_clock
from tsllm.errors import SettingsError
from tsllm.gateway.http.cors import Origins
from tsllm.gateway.http.keys import Keys

NEW_KEY = "a-key-that-came-later"
SETTLED = 1.1  # seconds, by which a changed file has been read


async def statuses(gateway, *keys, path="/v1/models"):
    return [(await gateway.get(path, key=key)).status for key in keys]


@on_virtual_clock
async def test_only_the_admin_key_opens_the_admin_routes(tmp_path):
    async with front(tmp_path) as gateway:
        assert await statuses(gateway, None, "wrong", KEY, ADMIN_KEY, path="/models") == [401, 401, 403, 200]
        assert await statuses(gateway, None, "wrong", KEY, ADMIN_KEY) == [401, 401, 200, 200]
        for method, path in (
            ("DELETE", "//models//llm/"),
            ("DELETE", "/%6dodels/llm"),
            ("HEAD", "/models"),
            ("POST", "/v1/unload_lora_adapter"),
        ):
            assert (await gateway.call(method, path)).status in (403, 405)
        assert [*gateway.registry.models] == ["llm"]


@on_virtual_clock
async def test_a_server_with_no_api_key_still_guards_its_admin_routes(tmp_path):
    async with front(tmp_path, keys=Keys(admin_key=ADMIN_KEY)) as gateway:
        assert await statuses(gateway, None, "", "any", ADMIN_KEY, path="/models") == [401, 401, 401, 200]
        assert await statuses(gateway, None, "any") == [200, 200]


@on_virtual_clock
async def test_the_worker_is_told_the_keys_name_and_no_header_changes_that(tmp_path):
    async with front(tmp_path) as gateway:
        for key in (KEY, BOBS_KEY):
            await gateway.post(CHAT, {}, key=key, headers={"X-Tsllm-Client": "carol"})
        requests = gateway.backend.workers[0].requests
        assert [request.client for request in requests] == ["alice", "bob"]
        assert "carol" not in repr(requests) and KEY not in repr(requests)


@on_virtual_clock
async def test_a_changed_file_applies_by_itself_and_open_requests_finish(tmp_path):
    async with front(tmp_path) as gateway:
        running = await gateway.begin("POST", CHAT, key=BOBS_KEY, json={"seconds": 5})
        (tmp_path / "keys").write_text(f"alice:{KEY}\ncarol:{NEW_KEY}\n")
        await asyncio.sleep(SETTLED)
        assert await statuses(gateway, KEY, BOBS_KEY, NEW_KEY) == [200, 401, 200]
        assert (await running).status == 200
        assert gateway.log.text.count("Read the API keys") == 1


@on_virtual_clock
async def test_a_secret_that_kubernetes_swaps_is_seen_with_the_same_size_and_time(tmp_path):
    def mount(version, key):
        (tmp_path / version).mkdir()
        (tmp_path / version / "secret").write_text(key)
        os.utime(tmp_path / version / "secret", (0, 0))
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    mount("..1", "key-one")
    (tmp_path / "secret").symlink_to("..data/secret")
    async with front(tmp_path, keys=Keys(api_key_file=tmp_path / "secret")) as gateway:
        mount("..2", "key-two")
        await asyncio.sleep(SETTLED)
        assert await statuses(gateway, "key-one", "key-two") == [401, 200]


@on_virtual_clock
async def test_a_file_that_is_emptied_or_deleted_keeps_the_old_keys_until_a_good_one_comes(tmp_path):
    async with front(tmp_path) as gateway:
        for count, spoil in enumerate((lambda path: path.write_text(""), lambda path: path.unlink()), 1):
            spoil(tmp_path / "keys")
            await asyncio.sleep(5)
            assert await statuses(gateway, None, KEY) == [401, 200]
            assert gateway.log.text.count("The old keys stay in use") == count
        (tmp_path / "keys").write_text(NEW_KEY)
        await asyncio.sleep(SETTLED)
        assert await statuses(gateway, KEY, NEW_KEY) == [401, 200]


@on_virtual_clock
async def test_half_of_a_write_is_never_a_key(tmp_path):
    async with front(tmp_path) as gateway:
        for length in range(1, len(NEW_KEY) + 1):
            (tmp_path / "keys").write_text(NEW_KEY[:length])
            await asyncio.sleep(0.3)
            assert await statuses(gateway, NEW_KEY[:length]) == [401]
        gateway.security.reload()  # as SIGHUP does
        await asyncio.sleep(0.01)
        assert await statuses(gateway, NEW_KEY) == [200]


@on_virtual_clock
async def test_a_pipe_is_read_only_once(tmp_path):
    reading, writing = os.pipe()
    os.write(writing, b"piped-key\n")
    os.close(writing)
    async with front(tmp_path, keys=Keys(api_key_file=tmp_path / f"/dev/fd/{reading}")) as gateway:
        gateway.security.reload()
        await asyncio.sleep(SETTLED)
        assert await statuses(gateway, "piped-key") == [200] and "no key file" in gateway.log.text
    os.close(reading)


def cors(answer):
    return {name[15:]: value for name, value in answer.headers.items() if name.startswith("Access-Control-")}


@on_virtual_clock
async def test_only_the_allowed_origins_may_read_replies_in_a_browser(tmp_path):
    async def stream_with_cors_of_its_own(worker, request):
        return reply(b"data: 1\n\n", is_stream=True, **{"access-control-allow-origin": "*"})

    backend, ordinary = FakeBackend(), fake_ordinary_archive(tmp_path, "own")
    backend.behave("own", respond=stream_with_cors_of_its_own)
    async with front(tmp_path, ordinary, backend=backend, origins=["https://A.test:443/,http://b.test"]) as gateway:
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key,content-type"}
        allowed = await gateway.call("OPTIONS", "/v1/messages", key=None, headers=asking | {"Origin": "https://a.test"})
        headers = cors(allowed)
        assert set(headers.pop("Allow-Headers").lower().split(",")) == {"x-api-key", "content-type"}
        assert headers == {"Allow-Origin": "https://a.test", "Allow-Methods": "POST", "Max-Age": "600"}
        refused = await gateway.call("OPTIONS", "/v1/messages", key=None, headers=asking | {"Origin": "https://b.test"})
        assert (allowed.status, refused.status, cors(refused), refused.headers["Vary"]) == (204, 401, {}, "Origin")

        for path, key, status in (
            (CHAT, None, 401),
            ("/nowhere", KEY, 404),
            ("/health", KEY, 405),
            ("/predictions/own", KEY, 200),
        ):
            answer = await gateway.post(path, {}, key=key, headers={"Origin": "http://b.test"})
            assert (answer.status, answer.headers["Vary"]) == (status, "Origin")
            assert answer.headers.getall("Access-Control-Allow-Origin") == ["http://b.test"]
            assert set(cors(answer)["Expose-Headers"].split(",")) == {"X-Request-Id", "Retry-After"}
    with pytest.raises(SettingsError, match=r"not 'a\.test'"):
        Origins(["a.test"])


@pytest.mark.parametrize(("origins", "status", "allowed"), [([], 403, None), (["*"], 200, "*")])
@on_virtual_clock
async def test_without_keys_a_page_of_another_site_is_refused_unless_it_is_allowed(tmp_path, origins, status, allowed):
    async with front(tmp_path, keys=Keys(), origins=origins) as gateway:
        answer = await gateway.post(CHAT, {}, headers={"Origin": "https://any.test"})
        assert (answer.status, cors(answer).get("Allow-Origin")) == (status, allowed)
        assert "Allow-Credentials" not in cors(answer)


@pytest.mark.parametrize(
    ("host", "is_foreign"),
    [("localhost:8000", False), ("[::1]:8000", False), ("10.0.0.2", False), ("rebound.test", True)],
)
def test_a_page_is_ours_only_under_a_name_that_no_site_controls(host, is_foreign):
    request = make_mocked_request("POST", "/", headers={"Host": host, "Origin": f"http://{host}"})
    assert (Origins(()).is_foreign(request), Origins([f"http://{host}"]).is_foreign(request)) == (is_foreign, False)
