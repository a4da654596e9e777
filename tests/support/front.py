"""The gateway over fake workers, with a log that tests can read. It serves the model `llm`."""

import contextlib
import json
import os

from prometheus_client.parser import text_string_to_metric_families

from support.fake_archives import fake_archive
from support.fake_gateway import ADMIN_KEY, KEY, fake_gateway
from tsllm.gateway.access_log import AccessLog
from tsllm.gateway.http.cors import Origins
from tsllm.gateway.http.keys import Keys
from tsllm.gateway.http.security import Security
from tsllm.gateway.monitoring import Monitoring

BOBS_KEY = "the-key-that-bob-has"
CHAT = "/v1/chat/completions"


class LogFile:
    def __init__(self, path, as_json=True):
        self.path, self.descriptor = path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self.writer = AccessLog(as_json=as_json, descriptor=self.descriptor)

    @property
    def text(self):
        self.writer.flush()
        return self.path.read_text()

    @property
    def requests(self):
        return [line for line in map(json.loads, self.text.splitlines()) if "status" in line]


@contextlib.asynccontextmanager
async def front(folder, *more, keys=None, origins=(), certificate=None, endpoint=None, show_keys=False, **options):
    """By default alice has KEY, bob has BOBS_KEY, and both are in the file `keys`."""
    (folder / "keys").write_text(f"alice:{KEY}\nbob:{BOBS_KEY}\n")
    security = Security(keys or Keys(None, folder / "keys", ADMIN_KEY), Origins(origins), certificate)
    log, archives = LogFile(folder / "log"), [fake_archive(folder / "store", "llm"), *more]
    monitoring = Monitoring(log.writer, endpoint, show_keys=show_keys)
    async with fake_gateway(
        *archives, security=security, monitoring=monitoring, store=folder / "store", **options
    ) as gateway:
        gateway.log, gateway.security = log, security
        yield gateway
    assert not [key for key in (KEY, BOBS_KEY, ADMIN_KEY) if key in log.text]


async def scrape(gateway, key=None):
    """Gives a function that sums the series with a name and some labels, or gives None if there are none."""
    answer = await gateway.get("/metrics", key=key)
    assert answer.status == 200
    samples = [sample for family in text_string_to_metric_families(answer.body.decode()) for sample in family.samples]

    def total(name, **labels):
        found = [
            each.value for each in samples if each.name == f"tsllm_{name}" and labels.items() <= each.labels.items()
        ]
        return sum(found) if found else None

    total.text = answer.body.decode()
    return total
