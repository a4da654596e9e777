"""What `tsllm serve` makes of its options, up to where it would start TorchServe."""

import os
import signal
from types import SimpleNamespace

import pytest

from support.fake_archives import fake_archive, fake_ordinary_archive
from support.torchserve import free_port
from tsllm.cli import app
from tsllm.cli.serve import _invitation
from tsllm.errors import TsllmError
from tsllm.gateway import server


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Gives what the server would be started with."""
    started = SimpleNamespace()

    async def record(archives, folder, config, registry_options, options, security, monitoring, on_ready):
        vars(started).update(locals(), environment=dict(os.environ))

    def run(*arguments):
        app(["serve", "--port", str(free_port()), *map(str, arguments)], standalone_mode=False)
        return started

    monkeypatch.setattr(server, "serve_with_torchserve", record)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "store").mkdir()
    before = signal.getsignal(signal.SIGHUP)
    yield run
    signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--store store", "Name what to serve"),
        ("--store absent --on-demand", "The store absent is not a folder"),
        ("--store absent --admin-key k", "The store absent is not a folder"),
        ("--store store --admin-key k --host 0.0.0.0", "Give --api-key"),
        ("--store store --admin-key k --api-key k", "also an API key"),
        ("--store store --admin-key k --idle-timeout 5", "Give --on-demand too"),
        ("--store store --on-demand --memory-limit lots", "such as 16GiB"),
        ("--store store --on-demand --memory-limit 0", "such as 16GiB"),
        ("--store store --on-demand --name a", "--name is for a model on the command line"),
        ("--store store --on-demand --quantize int8", "--quantize is for a model on the command line"),
        ("--store store --on-demand --set max_num_seq=2", "Did you mean max_num_seqs"),
        ("absent.mar", "absent.mar"),
    ],
)
def test_bad_options_are_refused(serve, options, message):
    with pytest.raises(TsllmError, match=message):
        serve(*options.split())


def test_the_fleets_options_reach_the_registry(serve):
    given = "--store store --on-demand --idle-timeout 0 --memory-limit 1.5GiB --set llm.max_model_len=99"
    options = serve(*given.split()).registry_options
    assert (options.on_demand, options.is_managed, options.idle_timeout) == (True, False, 0)
    assert (options.memory_limit, options.settings) == (3 << 29, {"llm.max_model_len": "99"})


@pytest.mark.parametrize("variable", ["TSLLM_ADMIN_KEY", "TSLLM_ADMIN_KEY_FILE"])
def test_keys_come_from_the_environment_and_then_leave_it(serve, tmp_path, monkeypatch, variable):
    (tmp_path / "admin").write_text("admin\n")
    monkeypatch.setenv(variable, "admin")
    monkeypatch.setenv("TSLLM_API_KEY", "client")
    started = serve("--store", "store")
    assert started.registry_options.is_managed and started.archives == []
    assert all(started.security.keys.client_of({"X-Api-Key": key}) for key in ("admin", "client"))
    assert not {variable, "TSLLM_API_KEY"} & started.environment.keys()


def test_ordinary_archives_and_several_versions_are_taken_beside_an_llm(serve, tmp_path):
    paths = [fake_ordinary_archive(tmp_path, "resnet", version, file=f"{version}.mar").path for version in "12"]
    archives = serve(fake_archive(tmp_path, "llm").path, *paths).archives
    assert [(each.name, each.version) for each in archives] == [("llm", "1.0"), ("resnet", "1"), ("resnet", "2")]
    with pytest.raises(TsllmError, match="a name of its own"):
        serve(paths[0], paths[0])


def test_the_invitation_offers_only_what_a_model_can_do():
    text = _invitation("http://a", {"resnet": {"task": "predict"}}, has_key=False, has_admin=True)
    assert "/predictions/resnet -T FILE" in text and "http://a/models" in text
    assert "OpenAI" not in text and "chat" not in text
