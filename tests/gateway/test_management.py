"""The management API over fake workers. test_like_torchserve.py compares its replies with stock TorchServe's."""

import asyncio
import shutil
from urllib.parse import quote

import pytest

from support.fake_archives import GB, fake_adapter, fake_archive, fake_ordinary_archive
from support.fake_gateway import ADMIN_KEY, KEY, fake_gateway
from support.fake_worker import FakeBackend, FakeMachine
from support.virtual_clock import on_virtual_clock

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture
def store(tmp_path):
    store = tmp_path / "the store"
    fake_archive(store, "llm")
    fake_archive(store, "llm", "2.0", file="llm-2.mar")
    fake_ordinary_archive(store, "resnet")
    fake_adapter(store / "adapters/tuned")
    return store


async def state_of(gateway):
    names = [model["modelName"] for model in (await gateway.admin("GET", "/models")).json["models"]]
    described = [(await gateway.admin("GET", f"/models/{name}/all")).json for name in names]
    return described, (await gateway.get("/v1/models")).json, gateway.backend.alive, [*gateway.backend.staged]


@on_virtual_clock
async def test_only_the_admin_key_opens_it(store):
    async with fake_gateway(store=store) as gateway:
        for method, path in (
            ("GET", "/models"),
            ("POST", "/models?url=llm.mar"),
            ("DELETE", "/models/a"),
            ("POST", LOAD),
        ):
            assert [(await gateway.call(method, path, key=key)).status for key in (None, "x", KEY)] == [401, 401, 403]
        assert not gateway.backend.workers
        assert (await gateway.admin("POST", "/models?url=llm.mar")).status == 200
        assert (await gateway.post("/v1/completions", {}, key=ADMIN_KEY)).status == 200


@on_virtual_clock
async def test_each_way_to_name_an_archive_in_the_store(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (store / "team").mkdir()
    shutil.copy(store / "resnet.mar", store / "team/v1..2 é.mar")
    (store / "link.mar").symlink_to("resnet.mar")
    (mounted := tmp_path / "mounted").symlink_to(store)
    whole = store / "team/v1..2 é.mar"
    urls = "resnet.mar", "./link.mar", "team/v1..2 é.mar", "the store/resnet.mar", str(whole), whole.as_uri()
    async with fake_gateway(store=mounted) as gateway:
        for number, url in enumerate((*urls, f"file://localhost{mounted}/resnet.mar")):
            answer = await gateway.admin("POST", f"/models?url={quote(url, safe='')}&model_name=m{number}")
            assert answer.status == 200, answer.body
            assert (await gateway.admin("GET", f"/models/m{number}")).json[0]["modelUrl"] == url


@on_virtual_clock
async def test_nothing_outside_the_store_can_be_named(store, tmp_path):
    outside = fake_ordinary_archive(tmp_path / "the store 2", "secret").path
    adapter = fake_adapter(tmp_path / "adapter")
    (store / "link.mar").symlink_to(outside)
    (store / "folder").symlink_to(outside.parent)
    (store / "adapter").symlink_to(adapter)
    (store / "loop").symlink_to("loop")
    (hollow := store / "hollow/deep").mkdir(parents=True)
    (hollow / "weights").symlink_to(adapter / "adapter_model.safetensors")
    (store / "indirect").mkdir()
    (store / "indirect/inner").symlink_to(hollow)
    places = [str(outside), outside.as_uri(), str(adapter), "../the store 2/secret.mar", "..\\secret.mar", "../adapter"]
    places += ["link.mar", "folder/secret.mar", "adapter", "hollow", "indirect", "loop", ".", str(store), "/", "~"]
    places += [f"{store.as_uri()}/%2e%2e/adapter", "%2e%2e/adapter", f"file://host{store}/resnet.mar", "file://"]
    places += ["http://127.0.0.1:1/resnet.mar", "s3://bucket/resnet.mar", "resnet.mar\0", "x" * 4000, "org/hub-model"]
    async with fake_gateway(fake_archive(tmp_path, "base"), store=store) as gateway:
        before = await state_of(gateway)
        for place in places:
            model = await gateway.admin("POST", "/models", json={"url": place})
            lora = await gateway.admin("POST", LOAD, json={"lora_name": "a", "lora_path": place})
            assert (model.status, model.json["type"]) == (404, "ModelNotFoundException"), place
            assert (lora.status, lora.json["error"]["type"]) == (404, "NotFoundError"), place
        assert await state_of(gateway) == before


@on_virtual_clock
async def test_bad_input_is_named_and_changes_nothing(store):
    (store / "damaged.mar").write_bytes(b"PK no zip")
    as_json, new = {"Content-Type": "application/json"}, "/models?url=resnet.mar&model_name=new"
    async with fake_gateway(store=store) as gateway:
        await gateway.admin("POST", "/models?url=llm.mar&initial_workers=2")
        before = await state_of(gateway)
        for method, path, options, status, words in (
            ("POST", "/models?url=damaged.mar", {}, 400, "damaged"),
            ("POST", "/models?url=adapters", {}, 400, "MANIFEST.json"),
            ("POST", "/models?url=resnet.mar&model_name=a%2Fb", {}, 400, "cannot be named"),
            ("POST", "/models?url=llm.mar&model_name=b&handler=mine.py", {}, 400, "chosen at build"),
            ("POST", f"{new}&handler=..%2Fmine.py", {}, 400, "a file in the archive"),
            ("POST", f"{new}&handler=%2Ftmp%2Fmine.py", {}, 400, "a file in the archive"),
            ("POST", f"{new}&initial_workers=two", {}, 400, "initial_workers"),
            ("POST", f"{new}&initial_workers=100000", {}, 400, "256"),
            ("POST", f"{new}&batch_size=0", {}, 400, "batchSize"),
            ("POST", f"{new}&batch_size=-5", {}, 400, "batch_size"),
            ("POST", f"{new}&synchronous=perhaps", {}, 400, "synchronous"),
            ("POST", f"{new}&initial_worker=2", {}, 400, "Did you mean initial_workers"),
            ("POST", new, {"data": b"{", "headers": as_json}, 400, "not valid JSON"),
            ("POST", new, {"data": b"[" * 50_000, "headers": as_json}, 400, "not valid JSON"),
            ("POST", new, {"json": [1]}, 400, "must be an object"),
            ("POST", new, {"json": {"url": 5}}, 400, "url"),
            ("POST", new, {"json": {"url": "\ud800"}}, 400, "url"),
            ("POST", new, {"data": bytes(100_000)}, 413, "limit"),
            ("PUT", "/models/llm?min_worker=-1", {}, 400, "min_worker"),
            ("PUT", "/models/llm?min_worker=1.5", {}, 400, "min_worker"),
            ("PUT", "/models/llm?min_worker=", {}, 400, "min_worker"),
            ("PUT", "/models/llm?min_workers=4", {}, 400, "Did you mean min_worker"),
            ("PUT", "/models/llm", {"data": {"min_worker": "4"}}, 400, "form"),
            ("GET", "/models?limit=all", {}, 400, "limit"),
            ("DELETE", "/models/llm/all", {}, 404, "all does not exist"),
        ):
            answer = await gateway.admin(method, path, **options)
            assert (answer.json["code"], words in answer.json["message"]) == (status, True), (path, answer.body)
        assert await state_of(gateway) == before


@on_virtual_clock
async def test_parameters_come_in_the_query_or_as_json_and_reach_the_archive(store):
    async with fake_gateway(store=store, replicas=2) as gateway:
        await gateway.admin("POST", "/models?url=llm.mar&batch_size=3&startup_timeout=77&s3_sse_kms=false&runtime=")
        await gateway.admin("POST", "/models?batch_size=9", data=b'{"url": "resnet.mar", "handler": "other.py"}')
        (llm,), (resnet,) = [(await gateway.admin("GET", f"/models/{name}")).json for name in ("llm", "resnet")]
        assert [llm[key] for key in ("minWorkers", "batchSize", "startupTimeout")] == [2, 3, 77]
        assert [resnet[key] for key in ("minWorkers", "batchSize")] == [1, 9]
        assert gateway.backend.workers_of("resnet")[0].archive.model["handler"] == "other.py"
        scaled = await gateway.admin("PUT", "/models/llm?number_gpu=0", json={"min_worker": 3, "synchronous": True})
        assert (scaled.status, len(gateway.backend.workers_of("llm"))) == (200, 3)
        assert "customizedMetadata" not in (await gateway.admin("GET", "/models/llm?customized=true")).json[0]
        assert not any(worker.requests for worker in gateway.backend.workers)  # such a call wedges a tsllm archive


@on_virtual_clock
async def test_a_model_that_does_not_fit_or_load_is_refused_with_its_cause(store):
    fake_archive(store, "huge", weights=50 * GB)
    (backend := FakeBackend()).behave("resnet", load_error="No module named 'cv2'")
    async with fake_gateway(store=store, backend=backend, machine=FakeMachine(memory=10 * GB)) as gateway:
        await gateway.admin("POST", "/models?url=llm.mar")
        before = await state_of(gateway)
        for name, status, cause in (("huge", 507, "GiB"), ("resnet", 500, "cv2")):
            error = (await gateway.admin("POST", f"/models?url={name}.mar")).json
            assert (error["code"], cause in error["message"]) == (status, True), error
            assert error["message"].startswith(f"Failed to start workers for model {name} version: 1.0")
        assert await state_of(gateway) == before
        assert (await gateway.get("/ready")).status == 200


@on_virtual_clock
async def test_no_request_fails_while_its_model_gets_a_new_version(store):
    async with fake_gateway(store=store) as gateway:
        await gateway.admin("POST", "/models?url=llm.mar")
        answers, is_done = [], False

        async def client(path):
            while not is_done:
                answers.extend([await gateway.post(path, {"seconds": 0.3}), await gateway.get("/ready")])

        clients = asyncio.gather(*map(client, ("/v1/completions", "/predictions/llm")))
        steps = ("POST", "?url=llm-2.mar"), ("PUT", "/llm/2.0/set-default"), ("DELETE", "/llm/1.0")
        for method, path in (*steps, ("POST", "?url=resnet.mar&synchronous=false"), ("DELETE", "/resnet")):
            assert (await gateway.admin(method, f"/models{path}")).status in (200, 202)
            await asyncio.sleep(0.5)
        is_done = True
        await clients
        assert {answer.status for answer in answers} == {200}
        assert {answer.json.get("version") for answer in answers} == {"1.0", "2.0", None}


@on_virtual_clock
async def test_a_change_is_made_whole_though_its_client_hangs_up(store):
    async def hang_up_on(method, path, **options):
        task = await gateway.begin(method, path, key=ADMIN_KEY, **options)
        assert task.cancel(), task.result()
        await asyncio.sleep(10)
        return len(gateway.backend.alive), [*gateway.registry.cards]

    async with fake_gateway(store=store) as gateway:
        assert await hang_up_on("POST", "/models?url=llm.mar") == (1, ["llm"])
        assert await hang_up_on("PUT", "/models/llm?min_worker=3&max_worker=5&synchronous=true") == (3, ["llm"])
        assert await hang_up_on("POST", LOAD, json={"lora_name": "a", "lora_path": "adapters/tuned"}) == (
            3,
            ["llm", "a"],
        )
        assert all("a" in worker.adapters for worker in gateway.backend.alive)
        assert await hang_up_on("POST", UNLOAD, json={"lora_name": "a"}) == (3, ["llm"])
        assert await hang_up_on("DELETE", "/models/llm") == (0, [])
        gateway.backend.behave("resnet", load_error="No.")
        assert await hang_up_on("POST", "/models?url=resnet.mar") == (0, [])
        assert not gateway.backend.staged


@on_virtual_clock
async def test_a_file_that_on_demand_has_listed_can_still_be_registered_once(store):
    async with fake_gateway(store=store, on_demand=True) as gateway:
        assert (await gateway.admin("GET", "/models/resnet")).json[0]["workers"] == []
        assert [(await gateway.admin("POST", "/models?url=resnet.mar")).status for _ in range(2)] == [200, 409]


@on_virtual_clock
async def test_adapters_with_vllms_replies(store, tmp_path):
    async def refusal(path, **body):
        error = (answer := await gateway.admin("POST", path, json=body)).json["error"]
        assert error["code"] == answer.status
        return answer.status, error["type"], error["message"]

    tuned = {"lora_name": "sql", "lora_path": str(store / "adapters/tuned")}
    async with fake_gateway(fake_archive(tmp_path, "base"), store=store) as gateway:
        loaded = await gateway.admin("POST", LOAD, json=tuned)
        assert loaded[:2] == (200, b"Success: LoRA adapter 'sql' added successfully.")
        assert (await gateway.post("/v1/completions", {"model": "sql"})).json["adapter"] == "sql"
        assert (await gateway.get("/v1/models/sql")).json["parent"] == "base"

        assert await refusal(LOAD, **tuned) == (
            400,
            "InvalidUserInput",
            "The lora adapter 'sql' has already been loaded.",
        )
        assert (await refusal(LOAD, lora_name="a"))[::2] == (400, "Both 'lora_name' and 'lora_path' must be provided.")
        assert "Unload the adapter first" in (await refusal(LOAD, **tuned, load_inplace=True))[2]
        for wrong in ({"lora_name": "base"}, {"lora_name": "a b"}, {"lora_name": "a", "lora_path": "llm.mar"}):
            assert (await refusal(LOAD, **tuned | wrong))[0] == 400
        assert (await refusal(UNLOAD))[0] == 400

        await gateway.admin("POST", "/models?url=llm.mar")
        assert (await refusal(LOAD, **tuned | {"lora_name": "b", "model": "absent"}))[0] == 404
        assert (await gateway.admin("POST", LOAD, json=tuned | {"lora_name": "b", "model": "llm"})).status == 200
        assert (await gateway.get("/v1/models/b")).json["parent"] == "llm"

        unloaded = await gateway.admin("POST", UNLOAD, json={"lora_name": "sql", "lora_int_id": 1})
        assert unloaded[:2] == (200, b"Success: LoRA adapter 'sql' removed successfully.")
        assert await refusal(UNLOAD, lora_name="sql") == (
            404,
            "NotFoundError",
            "The lora adapter 'sql' cannot be found.",
        )
        assert (await gateway.post("/v1/completions", {"model": "sql"})).status == 404
