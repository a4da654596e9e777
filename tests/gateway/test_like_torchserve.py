"""One script runs against stock TorchServe and against `tsllm serve`, with only its URLs and its key changed."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support import ordinary
from support.gateway import ADMIN_KEY, serving
from support.page import photo
from support.torchserve import torchserve, wait_for

PICTURE = photo()["buffer"]


class Script:
    """Keeps each step's status, content type, body and X-Echo header, by the step's call."""

    def __init__(self, inference, management, key):
        self.inference, self.management = inference, management
        self.http = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {}, timeout=120, trust_env=False
        )
        self.steps = {}

    def call(self, base, method, path, **options):
        response = self.http.request(method, base + path, **options)
        kind = response.headers.get("Content-Type", "application/octet-stream")
        step = f"{len(self.steps)}: {method} {path}"
        self.steps[step] = response.status_code, kind, response.content, response.headers.get("X-Echo")

    def manage(self, method, path, **options):
        self.call(self.management, method, path, **options)

    def infer(self, method, path, **options):
        self.call(self.inference, method, path, **options)

    def until_ready(self, model):
        def workers():
            return self.http.get(f"{self.management}/models/{model}").json()[0]["workers"]

        wait_for(lambda: [worker["status"] for worker in workers()] == ["READY"])

    def run(self):
        with self.http:
            self.register()
            self.predict()
            self.change_versions()
            self.make_mistakes()
            self.unregister()
        return self.steps

    def register(self):
        self.infer("GET", "/ping")
        self.manage("GET", "/models")
        options = "batch_size=4&max_batch_delay=10&response_timeout=60&startup_timeout=200&runtime=python"
        self.manage("POST", f"/models?url=first.mar&initial_workers=1&synchronous=True&{options}")
        self.manage("POST", "/models", json={"url": "second.mar", "initial_workers": 0, "max_batch_delay": 20})
        self.manage("POST", "/models?url=sentiment.mar&model_name=mood&initial_workers=3&synchronous=false")
        self.manage("POST", "/models?url=broken.mar&model_name=idle&initial_workers=0&handler=other.py")
        self.until_ready("mood")
        for query in ("", "?limit=2", "?limit=2&next_page_token=2", "?limit=3", "?limit=500&next_page_token=-1"):
            self.manage("GET", f"/models{query}")
        for path in ("animals", "animals/2.0", "animals/all", "animals?customized=true", "mood/", "idle"):
            self.manage("GET", f"/models/{path}")
        self.infer("GET", "/ping")

    def predict(self):
        for path in ("/predictions/animals", "/predictions/animals/1.0", "/explanations/animals"):
            self.infer("PUT", path, content=PICTURE)
            self.infer("POST", path, files={"data": ("cat.jpg", PICTURE, "image/jpeg")})
        for path in ("/invocations?model_name=animals", "/models/animals/invoke", "/v1/models/animals:explain"):
            self.infer("POST", path, content=PICTURE, headers={"Content-Type": "image/jpeg"})
        self.infer("POST", "/v2/models/animals/infer", content=PICTURE)
        self.infer("POST", "/predictions/animals", content=b"no picture")

        report = {"X-Report": "row", "X-User": "ann"}
        self.infer("POST", "/predictions/animals", content=bytes(range(256)), headers={"X-Report": "bytes"})
        self.infer("POST", "/predictions/animals", data={"a": "1 & 2", "b": "é"}, headers=report)
        self.infer("POST", "/predictions/animals", data={"a": "1"}, files={"f": b"\xff\0"}, headers=report)
        self.infer("POST", "/predictions/animals", json={"model": "other", "priority": "high"}, headers=report)
        self.infer("GET", "/predictions/animals/1.0/some/path", headers=report)
        self.infer("POST", "/predictions/animals", content=b"a", headers=report | {"X-User": "Zoë".encode()})
        packed = gzip.compress(b"a", mtime=0)
        self.infer("POST", "/predictions/animals", content=packed, headers=report | {"Content-Encoding": "gzip"})
        self.infer("POST", "/predictions/animals", content=b"a", headers={"X-Report": "crash"})

        self.infer("POST", "/predictions/mood", content="a good café", headers={"Content-Type": "text/plain"})
        self.infer("POST", "/predictions/mood", data={"data": "a bad film"})
        self.infer("POST", "/v1/models/mood:predict", json={"instances": ["a good film"]})

    def change_versions(self):
        self.infer("POST", "/predictions/animals/2.0", content=PICTURE)
        self.manage("PUT", "/models/animals/2.0?min_worker=1&max_worker=3&synchronous=true&timeout=10")
        self.manage("PUT", "/models/animals/2.0/set-default")
        self.infer("POST", "/predictions/animals", content=PICTURE)
        self.infer("POST", "/predictions/animals/1.0", content=PICTURE)
        self.manage("GET", "/models/animals")
        self.manage("PUT", "/models/animals?min_worker=1")
        self.manage("PUT", "/models/animals?min_worker=0&model_version=1.0&synchronous=true")
        self.manage("PUT", "/models/mood?synchronous=true")

    def make_mistakes(self):
        for query in ("", "url=first.mar", "url=absent.mar", "url=../first.mar", "url=first.mar&runtime=java"):
            self.manage("POST", f"/models?{query}")
        self.manage("POST", "/models?url=broken.mar&initial_workers=1")
        for path in ("broken", "absent", "absent/all", "animals/3.0"):
            self.manage("GET", f"/models/{path}")
        for path in ("absent", "animals/3.0", "animals?min_worker=2&max_worker=1"):
            self.manage("PUT", f"/models/{path}")
        for path in ("absent/1.0", "animals/3.0"):
            self.manage("PUT", f"/models/{path}/set-default")
        for path in ("absent", "animals/3.0", "animals", "animals/2.0"):
            self.manage("DELETE", f"/models/{path}")
        self.manage("DELETE", "/models")
        self.manage("POST", "/models/animals")
        for path in ("absent", "animals/3.0"):
            self.infer("POST", f"/predictions/{path}", content=PICTURE)

    def unregister(self):
        for path in ("animals/1.0", "animals", "mood/1.0", "idle"):
            self.manage("DELETE", f"/models/{path}")
        self.manage("GET", "/models")
        self.infer("POST", "/predictions/animals", content=PICTURE)


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """Stock TorchServe's steps, and the gateway's."""
    folder = tmp_path_factory.mktemp("differential")
    (store := folder / "store").mkdir()
    ordinary.archive_classifier(store / "first.mar", folder, "1.0")
    ordinary.archive_classifier(store / "second.mar", folder, "2.0")
    ordinary.archive_sentiment(store / "sentiment.mar", folder)
    failing = "def handle(data, context):\n    raise OSError('no weights here')\n"
    ordinary.archive_of_code(store / "broken.mar", "broken", code=failing)

    def on_stock():
        with torchserve(store) as server:
            return Script(server.url, server.management, None).run()

    with ThreadPoolExecutor(1) as pool:
        stock = pool.submit(on_stock)
        with serving(folder, "--store", store, TSLLM_ADMIN_KEY=ADMIN_KEY) as gateway:
            ours = Script(gateway.url, gateway.url, ADMIN_KEY).run()
        return stock.result(), ours


def without_processes(body):
    """A worker's id, start, memory and process differ between any two servers, so only their types are compared."""
    described = json.loads(body)
    for version in described:
        for worker in version["workers"]:
            worker |= {key: type(worker[key]) for key in ("id", "startTime", "memoryUsage", "pid")}
        version["jobQueueStatus"]["remainingCapacity"] = int  # --max-waiting is 256, and TorchServe's queue 100
    return [list(version.items()) for version in sorted(described, key=lambda version: version["modelVersion"])]


def test_every_step_has_the_same_reply(steps):
    stock, ours = steps
    assert [*stock] == [*ours]
    differences = {}
    for step, (status, kind, body, echo) in stock.items():
        own_status, own_kind, own_body, own_echo = ours[step]
        if " GET /models/" in step and status == own_status == 200:
            body, own_body = without_processes(body), without_processes(own_body)
        elif "broken.mar&initial_workers=1" in step:  # the gateway goes on to give the cause
            body, own_body = json.loads(body), json.loads(own_body)
            own_body["message"], _, cause = own_body["message"].partition(". ")
            assert "no weights here" in cause
        elif "POST /predictions/" in step and status == 404:  # an OpenAI error stands beside TorchServe's fields
            body, own_body = json.loads(body), json.loads(own_body)
            assert own_body.pop("error")["code"] == "model_not_found"
        if (status, kind, body, echo) != (own_status, own_kind, own_body, own_echo):
            differences[step] = (status, kind, body, echo), (own_status, own_kind, own_body, own_echo)
    assert not differences, "\n".join(f"{step}\n  {stock}\n  {own}" for step, (stock, own) in differences.items())


def test_the_script_saw_what_it_was_meant_to(steps):
    """Or two servers that fail alike would pass."""
    _, ours = steps
    assert {status for status, *_ in ours.values()} == {200, 201, 202, 400, 403, 404, 405, 409, 422, 500, 503}
    answers = [
        json.loads(body) for step, (status, _, body, _) in ours.items() if "/predictions/" in step and status == 200
    ]
    assert {answer.get("version") for answer in answers} == {"1.0", "2.0", None}
    assert len({answer["score"] for answer in answers if "score" in answer}) == 2
    assert any(b'"customizedMetadata": {\n      "labels": 3' in body for _, _, body, _ in ours.values())
