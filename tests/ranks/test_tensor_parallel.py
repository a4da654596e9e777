"""Two gloo ranks on the CPU."""

import signal
from types import SimpleNamespace

import httpx
import psutil
import pytest

from support.families import save_family
from support.gateway import serving
from support.ranks import run_ranks
from support.torchserve import torchserve, wait_for
from tsllm import LLM, SamplingParams
from tsllm.archive.builder import Build, Recipe
from tsllm.errors import SettingsError
from tsllm.handlers import TextHandler
from tsllm.settings import Settings

# Both ranks load each model and run the same requests, so no steps need sending.
SCRIPT = """
import sys
from transformers import AutoModelForCausalLM
from support.families import assert_serves_as
from support.ranks import fork_ranks
from tsllm import LLM, SamplingParams
from tsllm.loading.backends import hf
from tsllm.runners.process_group import Ranks

fork_ranks(2)
Ranks.send = lambda self, message: None
for folder in sys.argv[1:]:
    for quantization, tolerance in ((None, 2e-4), ("int8", 0.08)):
        whole = LLM(folder, runner="packed", quantization=quantization).model.plan.footprint.weight_bytes
        llm = LLM(folder, tensor_parallel_size=2, quantization=quantization)
        if llm.model.follow:
            llm.generate([0], SamplingParams(max_tokens=1))  # rank 0's warm-up
        assert llm.model.plan.footprint.weight_bytes < 0.9 * whole, folder
        assert_serves_as(llm, AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"), tolerance)
print("rank agrees")
"""
# As a cluster may set them for every job.
OTHER_INTERFACES = {"GLOO_SOCKET_IFNAME": "cluster0", "NCCL_SOCKET_IFNAME": "cluster0"}


def assert_ranks_listen_on_loopback(family):
    """torchrun's store and each rank's gloo. NCCL cannot run here, so only what it is told is checked."""
    ranks = [process for process in family if process.status() != "zombie" and "LOCAL_RANK" in process.environ()]
    assert {rank.environ()["LOCAL_RANK"] for rank in ranks} == {"0", "1"}
    for process in (*ranks, ranks[0].parent()):
        assert {each.laddr.ip for each in process.connections() if each.status == "LISTEN"} == {"127.0.0.1"}
    assert {rank.environ()["NCCL_SOCKET_IFNAME"] for rank in ranks} == {"=lo"}


def test_each_style_of_plan_gives_the_whole_models_result(tmp_path):
    families = ["llama", "phi3", "olmo2", "mixtral", "gpt_oss"]
    for family in families:
        save_family(tmp_path / family, family, intermediate_size=128)
    result = run_ranks(SCRIPT, *families, cwd=tmp_path)
    assert result.stdout.count("rank agrees") == 2, result.stderr


@pytest.mark.parametrize(
    ("family", "size", "message"),
    [
        ("llama", 4, "2 KV heads"),
        ("gpt2", 2, "no sharding plan"),
        ("lfm2", 2, "conv layers"),
        ("llama", 2, "TorchServe"),
    ],
)
def test_what_cannot_be_divided_says_why(family, size, message, tmp_path):
    save_family(tmp_path, family)
    with pytest.raises(SettingsError, match=message):
        LLM(tmp_path, tensor_parallel_size=size)


def test_a_build_refuses_it_too(tiny_text):
    with pytest.raises(SettingsError, match=r"2 KV heads|has the shape"):
        Build(Recipe(str(tiny_text), "m", settings=Settings.parse({"tensor_parallel_size": 4})))


def test_through_torchserve_and_after_a_rank_is_killed(tiny_text, tmp_path):
    Build(Recipe(str(tiny_text), "m", store=tmp_path, settings=Settings.parse({"tensor_parallel_size": 2}))).write()
    body = {"prompt": "Once upon a time", "max_tokens": 12, "temperature": 0}
    (expected,) = LLM(tiny_text).generate(body["prompt"], SamplingParams(max_tokens=12, temperature=0))
    with torchserve(tmp_path, **OTHER_INTERFACES) as server:
        assert server.register("m.mar").status_code == 200, server.log
        assert server.predict("m", json=body).json()["choices"][0]["text"] == expected.text

        family = psutil.Process(server.pid).children(recursive=True)
        assert_ranks_listen_on_loopback(family)
        (follower,) = [process for process in family if process.environ().get("LOCAL_RANK") == "1"]
        long = body | {"max_tokens": 1000, "ignore_eos": True, "stream": True, "n": 16}
        with (
            pytest.raises((httpx.ReadError, httpx.RemoteProtocolError)),  # and no timeout
            server.http.stream("POST", f"{server.base_url('m')}/completions", json=long, timeout=15) as response,
        ):
            lines = response.iter_lines()
            next(lines)
            follower.send_signal(signal.SIGKILL)
            list(lines)
        # A reply that rank 0 had on its way can make TorchServe restart the ranks a second time.
        choices = wait_for(
            lambda: "choices" in (reply := server.predict("m", json=body)).text and reply.json()["choices"]
        )
        assert choices[0]["text"] == expected.text
        assert_ranks_listen_on_loopback(psutil.Process(server.pid).children(recursive=True))


def test_serve_keeps_the_ranks_of_any_archive_on_loopback(tiny_text, tmp_path):
    """One that was built for one rank has no plugin for torchrun, and neither has an older one."""
    Build(Recipe(str(tiny_text), "m", store=tmp_path)).write()
    with serving(tmp_path, "m.mar", "--set", "tensor_parallel_size=2", **OTHER_INTERFACES) as gateway:
        assert_ranks_listen_on_loopback(gateway.family())


def test_a_yaml_with_torchruns_own_rendezvous_is_refused(tmp_path):
    """As one for torch-model-archiver would be written."""
    yaml = {"continuousBatching": True, "tensor_parallel_size": 2, "torchrun": {"nproc-per-node": 2}}
    context = SimpleNamespace(
        manifest={}, model_name="m", model_yaml_config=yaml, system_properties={"model_dir": str(tmp_path)}
    )
    with pytest.raises(SettingsError, match="would listen on every interface"):
        TextHandler().initialize(context)
