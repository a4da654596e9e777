import contextlib
import json
import math
import re
import shutil
import subprocess
import time

import httpx
import pytest

from support.models import ROOT
from support.torchserve import free_port, wait_for

ALERTS = ROOT / "deploy/prometheus-alerts.yaml"
TOTALS = (
    "prompt_tokens_total",
    "generation_tokens_total",
    "prefix_cache_hits_total",
    "e2e_request_latency_seconds_count",
    "key_prompt_tokens_total",
    "key_generation_tokens_total",
    "key_cached_tokens_total",
)


def complete(gateway, **options):
    return gateway.http.post(
        "/v1/completions", json={"model": "long", "prompt": "word " * 40, "max_tokens": 7} | options
    ).json()


def test_the_counters_are_the_sum_of_usage(gateway):
    def totals():
        return [gateway.metric(name) for name in TOTALS]

    complete(gateway)  # which ends whatever an earlier client left
    time.sleep(1)  # and its figures are published by then
    before = totals()
    usages = [
        complete(gateway, **options)["usage"]
        for options in ({}, {"n": 3}, {"prompt": ["a", "b c"]}, {"max_tokens": 0, "echo": True})
    ]
    sums = [sum(usage[key] for usage in usages) for key in ("prompt_tokens", "completion_tokens")]
    sums += [sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages), 7]
    sums += sums[:3]
    assert sums[2] > 0
    wait_for(lambda: [now - then for now, then in zip(totals(), before, strict=True)] == sums, 5)
    assert "ts_inference_requests_total" in gateway.http.get("/metrics").text


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus on the PATH")
def test_prometheus_answers_every_query_of_the_dashboard(gateway, tmp_path):
    job = {
        "job_name": "tsllm",
        "scrape_interval": "250ms",
        "static_configs": [{"targets": [f"127.0.0.1:{gateway.port}"]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    panels = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]

    def values(query):
        query = query.replace("$model", "long").replace("$__rate_interval", "1m")
        with contextlib.suppress(httpx.TransportError, ValueError):
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": query}, trust_env=False).json()
            return [float(series["value"][1]) for series in reply["data"]["result"]]

    command = [
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
    ]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus:
        try:
            wait_for(lambda: values("up") == [1])
            complete(gateway)
            for query in queries:
                wait_for(lambda query=query: (found := values(query)) and all(map(math.isfinite, found)), 15)
            assert values('tsllm_e2e_request_latency_seconds_bucket{model_name="long",le=~"640(.0)?"}')[0] > 0
        finally:
            prometheus.kill()


def test_the_alerts_name_only_metrics_that_exist(gateway):
    served = gateway.http.get("/metrics").text
    names = set(re.findall(r"tsllm_\w+", ALERTS.read_text()))
    assert names and [name for name in names if not re.search(rf"(?m)^{name}[{{ ]", served)] == []


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool on the PATH")
def test_each_alert_fires_on_its_fault_and_none_on_a_healthy_server(tmp_path):
    bucket = 'tsllm_request_queue_time_seconds_bucket{{model_name="m",le="{}"}}'.format
    responses = 'tsllm_http_responses_total{{model_name="m",status="{}"}}'.format
    flat, one, rising = "0x30", "1x30", "0+60x30"
    faults = {  # by alert: a series, its healthy values, and its faulty ones
        "TsllmDown": ('up{job="tsllm"}', one, flat),
        "TsllmTorchServeDown": ("tsllm_torchserve_up", one, flat),
        "TsllmNotReady": ('tsllm_ready{model_name="m"}', one, flat),
        "TsllmServerErrors": (responses(502), flat, rising),
        "TsllmRefusingRequests": (responses(429), flat, rising),
        "TsllmLongQueue": (bucket("1.0"), rising, flat),
        "TsllmPreempting": ('tsllm_num_preemptions_total{model_name="m"}', flat, rising),
        "TsllmHandlerTimeouts": ('tsllm_requests_cancelled_total{model_name="m",reason="timeout"}', flat, rising),
        "TsllmReloadFailed": ('tsllm_reload_failed{model_name="m",reason="no_memory"}', flat, one),
    }
    assert set(faults) == set(re.findall(r"alert: (\w+)", ALERTS.read_text()))
    tests = []
    for firing in (None, *faults):
        series = {name: bad if alert == firing else good for alert, (name, good, bad) in faults.items()}
        series |= dict.fromkeys((responses(200), bucket("40.0"), bucket("+Inf")), rising)
        samples = [{"labels": f'{{alertname="{firing}"}}', "value": 1}] if firing else []
        check = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "25m",
            "exp_samples": samples,
        }
        inputs = [{"series": name, "values": values} for name, values in series.items()]
        tests.append({"interval": "1m", "input_series": inputs, "promql_expr_test": [check]})
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    subprocess.run(["promtool", "check", "rules", ALERTS], check=True)
    subprocess.run(["promtool", "test", "rules", tmp_path / "tests.yml"], check=True)
