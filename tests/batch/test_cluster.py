"""Jobs on Ray Data. Those that start a real cluster, on loopback, are large."""

import ipaddress
import json
import re
import shutil
import subprocess
import sys

import psutil
import pytest
from ray_cluster import ray_cluster

from support.batch_files import choices, count_lines, read_results, sampled, start_batch, wait_until, write_lines
from support.models import ROOT
from tsllm.batch.cluster import JobActor, Pool, plan_pool, run_on_ray
from tsllm.batch.job import open_job
from tsllm.batch.lines import Line, Result
from tsllm.batch.model_source import ModelSource
from tsllm.errors import TsllmError

HEAD, SMALL, LARGE, GPUS = {"memory": 1}, {"CPU": 8}, {"CPU": 20}, {"CPU": 32, "GPU": 4}


@pytest.mark.parametrize(
    ("nodes", "options", "expected"),
    [
        ([HEAD, SMALL, SMALL], ("auto", None, None), Pool(2, 8, 0)),
        ([SMALL, LARGE], ("auto", None, None), Pool(3, 8, 0)),
        ([SMALL, LARGE], ("auto", None, 4), Pool(7, 4, 0)),
        ([SMALL, LARGE], ("auto", 1, None), Pool(1, 8, 0)),
        ([SMALL, GPUS, GPUS], ("auto", None, 2), Pool(8, 2, 1)),
        ([SMALL, GPUS], ("cpu", None, None), Pool(5, 8, 0)),
    ],
)
def test_an_engine_for_each_node_or_gpu(nodes, options, expected):
    assert plan_pool(nodes, *options) == expected


@pytest.mark.parametrize(("options", "message"), [(("cuda", None, None), "no GPU"), (("auto", None, 9), "has 9 CPUs")])
def test_a_pool_that_would_wait_for_ever_is_refused(options, message):
    with pytest.raises(TsllmError, match=message):
        plan_pool([HEAD, SMALL], *options)


def test_an_actor_answers_only_with_the_jobs_own_model(archive, monkeypatch):
    pyarrow = pytest.importorskip("pyarrow")
    monkeypatch.setattr("tsllm.batch.cluster.calm_the_collector", lambda: None)
    table = pyarrow.Table.from_pylist([Line("id", 1, json.dumps(sampled(1)[0]).encode())._asdict()])
    source = ModelSource(str(archive))
    (row,) = JobActor(source, source.fingerprint())(table).to_pylist()
    assert (row["id"], row["failure"], row["output_tokens"]) == ("id", "", 8)
    (row,) = JobActor(source, "another")(table).to_pylist()
    assert "differs from the model where the job was started" in row["failure"]


def test_rounds_go_on_while_they_answer_lines(archive, source, output, monkeypatch):
    """The first two rounds answer a line, twice over, and lose their node. Later ones answer nothing."""
    ray, rounds = pytest.importorskip("ray"), []

    def run_round(job, pool, block_size):
        rounds.append(job.num_left)
        if len(rounds) <= 2:
            yield from [Result(next(job.lines_left()).id, b"{}", False)] * 2
        raise ray.exceptions.NodeDiedError("The node is gone.")

    monkeypatch.setattr("tsllm.batch.cluster._run_round", run_round)
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": SMALL}])
    write_lines(source, sampled(3))
    with open_job(ModelSource(str(archive)), source, output) as job, pytest.raises(TsllmError, match="node is gone"):
        list(job.record(run_on_ray(job, None, None, print)))
    assert (rounds, count_lines(output)) == ([3, 2, 1, 1, 1], 2)


@pytest.mark.parametrize("address", ["local", "", "ray://127.0.0.1:1"])
def test_an_address_with_which_ray_would_not_join_a_cluster_is_refused(batch, source, address, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    write_lines(source, sampled(1))
    assert "HOST:PORT of a running cluster" in batch("--ray-address", address).stderr


@pytest.fixture(scope="module")
def cluster():
    pytest.importorskip("ray")
    with ray_cluster() as cluster:
        cluster.add_node()
        yield cluster


def listening_addresses(processes):
    pids = {process.pid for process in processes}
    connections = (each for each in psutil.net_connections() if each.pid in pids)
    addresses = [ipaddress.ip_address(each.laddr.ip) for each in connections if each.status == psutil.CONN_LISTEN]
    return [getattr(address, "ipv4_mapped", None) or address for address in addresses]


def actors_on(cluster, node):
    try:
        return [process for process in cluster.processes(node) if "MapWorker" in " ".join(process.cmdline())]
    except psutil.Error:  # a worker has just ended
        return []


@pytest.mark.large
def test_two_nodes_give_the_local_results_though_one_is_killed(cluster, batch, archive, source, output, tmp_path):
    second = cluster.add_node()
    addresses = listening_addresses([*cluster.processes(0), *cluster.processes(second)])
    assert addresses and all(address.is_loopback for address in addresses)
    write_lines(source, [*sampled(240, 150), '{"custom_id": "cut'])
    flags = "--set", "max_num_seqs=8"
    batch(*flags, output=(local := tmp_path / "local.jsonl"))
    output.write_text("".join(local.read_text().splitlines(keepends=True)[-5:]))  # as a local run would leave it

    with start_batch(archive, source, output, *flags, "--ray-address", cluster.address, env=cluster.environment) as job:
        try:
            # The head's actor is held as it starts, so the node that is killed is surely the one at work.
            held = wait_until(lambda: actors_on(cluster, 0), job)[0]
            held.suspend()
            wait_until(lambda: count_lines(output) > 25, job)
            cluster.kill(second)
            assert count_lines(output) < 241
            held.resume()
            _, log = job.communicate(timeout=900)
        finally:
            job.kill()
    assert job.returncode == 0, log
    assert "Running 236 lines on Ray. Engines: 2." in log

    def comparable(path):
        return {
            name: (each["id"], each["error"] or each["response"]["body"]["choices"])
            for name, each in read_results(path).items()
        }

    assert comparable(output) == comparable(local)


@pytest.mark.large
def test_a_model_that_cannot_load_stops_the_job_with_its_reason(cluster, archive, source, output):
    write_lines(source, sampled(2))
    flags = "--set", "max_model_len=100000", "--ray-address", cluster.address
    with start_batch(archive, source, output, *flags, env=cluster.environment) as job:
        log = job.stderr.read()
    assert (job.returncode, output.read_text()) == (1, "")
    assert re.search(r"Error: On the Ray node 127.0.0.1: .*max_model_len", log), log


@pytest.mark.large
def test_the_manuals_ray_commands(cluster, batch, archive, source, output, tmp_path):
    page = (ROOT / "docs" / "scaling.md").read_text()
    (command,) = re.findall(r"^tsllm (batch .*--ray-address.*)", page, re.MULTILINE)
    (pipeline,) = (code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "BatchActor" in code)
    write_lines(source, sampled(6))
    batch()
    shutil.copy(source, tmp_path / "requests.jsonl")
    shutil.copytree(archive, tmp_path / "smol.mar")
    options = {"cwd": tmp_path, "env": cluster.environment | {"RAY_ADDRESS": cluster.address}, "check": True}
    subprocess.run([sys.executable, "-m", "tsllm", *command.split()], **options)
    assert choices(tmp_path / "results.jsonl") == choices(output)
    printed = subprocess.run(
        [sys.executable, "-c", pipeline.replace("/models/", f"{tmp_path}/")], stdout=subprocess.PIPE, **options
    ).stdout.decode()
    assert "France:" in printed and "Japan:" in printed
