"""What each line of a batch file gets."""

import json
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from support.batch_files import CHAT, build_folder, choices, read_results, request, sampled, write_lines
from support.embedders import QUERY, save_embedder
from tsllm import LLM, SamplingParams
from tsllm.batch import BatchActor, input_file, lines, progress
from tsllm.engine.engine import Engine
from tsllm.errors import RequestError, TsllmError
from tsllm.scheduling.scheduler import Scheduler

HELLO = [{"role": "user", "content": "Hello"}]
GOOD = request("good", prompt="Once", max_tokens=2)


def test_chats_and_completions_are_the_engines_replies_in_openais_form(batch, archive, source, output):
    options = {"max_tokens": 6, "temperature": 1, "seed": 3}
    write_lines(
        source,
        [
            request("chat", CHAT, messages=HELLO, **options),
            request("日本語\u2028", prompt=["Once", "Twice"], n=2, **options),
            request(7, "/v1/tokenize", prompt="Once"),
            request("message", "/v1/messages", model="any", messages=HELLO, max_tokens=2),
        ],
    )
    run = batch()
    results = read_results(output)
    assert (run.returncode, run.stdout) == (0, "")
    assert "4 of 4 lines, 0 failed" in run.stderr
    assert all(list(each) == ["id", "custom_id", "response", "error"] for each in results.values())
    assert {(each["response"]["status_code"], each["error"]) for each in results.values()} == {(200, None)}
    chat = ChatCompletion.model_validate(results["chat"]["response"]["body"])
    completion = Completion.model_validate(results["日本語\u2028"]["response"]["body"])
    with LLM(archive) as llm:
        assert chat.choices[0].message.content == llm.chat(HELLO, SamplingParams(**options))[0].text
        expected = [each.text for each in llm.generate(["Once", "Twice"], SamplingParams(**options))]
        assert results[7]["response"]["body"]["tokens"] == llm.encode("Once")
    assert [choice.text for choice in completion.choices[::2]] == expected
    assert (chat.model, results["message"]["response"]["body"]["type"]) == ("tiny", "message")


def test_embeddings_and_reranking(batch, source, tmp_path):
    texts = ["Berlin has many people.", "A river."]
    write_lines(
        source,
        [request("embed", "/v1/embeddings", input=texts), request("rank", "/v1/rerank", query=QUERY, documents=texts)],
    )
    embedder, reranker = save_embedder(tmp_path / "e", "bert"), save_embedder(tmp_path / "r", "bert", scores=True)
    assert batch("--set", "pooling=mean", model=embedder, output=tmp_path / "e.jsonl").returncode == 0
    assert batch(model=reranker, output=tmp_path / "r.jsonl").returncode == 0
    embedded, ranked = read_results(tmp_path / "e.jsonl"), read_results(tmp_path / "r.jsonl")
    vectors = [each.embedding for each in CreateEmbeddingResponse(**embedded["embed"]["response"]["body"]).data]
    np.testing.assert_array_equal(np.float32(vectors), LLM(embedder, pooling="mean").embed(texts))
    assert ranked["rank"]["response"]["body"]["results"] == [r._asdict() for r in LLM(reranker).rerank(QUERY, texts)]
    assert embedded["rank"]["error"] and ranked["embed"]["error"]


BAD = [  # the line, and its result's custom_id, status and code
    ('{"custom_id": "cut", "url": "/v1/comp', "cut", None, "invalid_json_line"),
    ("[1, 2]", None, None, "invalid_json_line"),
    ('{"custom_id": "deep", "body": ' + "[" * 5000, "deep", None, "invalid_json_line"),
    ('{"custom_id": "bytes", "body": "caf\udce9"}', "bytes", None, "invalid_json_line"),
    (json.dumps(request("huge", prompt="a" * 30_000)), "huge", None, "line_too_large"),
    (GOOD | {"custom_id": None}, None, None, "invalid_custom_id"),
    (GOOD | {"custom_id": "get", "method": "GET"}, "get", None, "invalid_method"),
    (request("url", "/v1/images"), "url", None, "invalid_url"),
    (GOOD | {"custom_id": "body", "body": "Once"}, "body", None, "invalid_body"),
    (request("stream", prompt="Once", stream=True), "stream", 400, "invalid_stream"),
    (request("option", prompt="Once", temperature=-1), "option", 400, "invalid_temperature"),
    (request("long", prompt="a " * 2000), "long", 400, "context_length_exceeded"),
    (request("\ud800", prompt="\ud800"), "\ud800", 400, "bad_request"),
]


def test_a_bad_line_gets_an_error_with_its_number_and_id_and_the_rest_go_on(batch, source, output, monkeypatch):
    for module in (lines, input_file):
        monkeypatch.setattr(module, "MAX_LINE_BYTES", 10_000)
    texts = [each if isinstance(each, str) else json.dumps(each) for each in (*(bad[0] for bad in BAD), GOOD)]
    source.write_bytes("\n\n".join(texts).encode(errors="surrogateescape"))
    run = batch()
    assert run.returncode == 0
    assert f"{len(texts)} of {len(texts)} lines, {len(BAD)} failed" in run.stderr
    results = [json.loads(line) for line in output.read_text().splitlines()]
    assert [each["custom_id"] for each in results if not each["error"]] == ["good"]
    failed = {each["error"]["line"]: each for each in results if each["error"]}
    for index, (_, custom_id, status, code) in enumerate(BAD):
        result = failed[2 * index + 1]
        response, error = result["response"], result["error"]
        assert (result["custom_id"], response and response["status_code"], error["code"]) == (custom_id, status, code)
        assert not response or response["body"]["error"]["message"] == error["message"]


def test_a_line_that_fails_in_the_engine_takes_its_other_choices_along(batch, source, output, monkeypatch):
    add = Engine.add

    def fail():
        raise RequestError("No more.", status=500)

    def add_failing(engine, generation):
        if generation.params.seed == 99:  # the first choice
            generation.spend_token = fail
        add(engine, generation)

    monkeypatch.setattr(Engine, "add", add_failing)
    write_lines(source, [request("bad", prompt="Once", seed=99, n=3, max_tokens=500, ignore_eos=True), GOOD])
    assert batch().returncode == 0
    statuses = {name: result["response"]["status_code"] for name, result in read_results(output).items()}
    assert statuses == {"bad": 500, "good": 200}


@pytest.mark.parametrize(
    ("encoding", "between"),
    [("utf-8-sig", "\r\n"), ("utf-8", "\n \n\t\r\n"), ("utf-16", "\r\n"), ("utf-8", "\n\ufeff")],
)
def test_the_way_a_file_is_saved_changes_nothing(tmp_path, encoding, between):
    texts = [json.dumps(request(name, prompt="é\u2028"), ensure_ascii=False) for name in "abc"]
    (tmp_path / "saved").write_bytes(between.join(texts).encode(encoding))
    plain, saved = (
        input_file.InputFile(write_lines(tmp_path / "plain", texts)),
        input_file.InputFile(tmp_path / "saved"),
    )
    assert [saved.line(position)[1].decode() for position in range(saved.count)] == texts
    assert saved.fingerprint == plain.fingerprint


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([GOOD, "", request("other"), GOOD], "custom_id 'good' twice, on lines 1 and 4"),
        ([""], "in.jsonl is empty"),
        ([request(7), request("7")], "custom_id '7' twice"),
        (json.dumps([GOOD], indent=1).splitlines(), "none of its lines is a request. Line 1: "),
    ],
)
def test_a_file_is_refused_before_anything_is_written(batch, source, output, given, message):
    write_lines(source, given)
    run = batch()
    assert (run.returncode, output.exists()) == (1, False)
    assert message in run.stderr


def test_an_archives_own_handler_is_not_skipped_silently(batch, model, source, tmp_path):
    (handler := tmp_path / "own.py").write_text("from tsllm.handlers import TextHandler\nclass H(TextHandler): pass\n")
    archive = build_folder(model, tmp_path, handler=str(handler))
    write_lines(source, [GOOD])
    assert "has a handler of its own" in batch(model=archive).stderr
    assert batch("--ignore-handler", model=archive).returncode == 0


def test_lines_that_share_a_prefix_run_together(batch, source, output):
    """The cache has room for two of the eight policies, and each is still computed only once."""
    words = random.Random(0)
    policies = [" ".join(words.choices(["airs", "bank", "city", "door"], k=80))[:320] for _ in range(8)]
    requests = [request(i, prompt=f"{policies[i % 8]} case {i}", max_tokens=1) for i in range(48)]
    write_lines(source, words.sample(requests, len(requests)))
    assert batch("--set", "max_model_len=400", "--set", "kv_cache_memory_bytes=300KiB").returncode == 0
    usages = [result["response"]["body"]["usage"] for result in read_results(output).values()]
    assert sum(usage.get("prompt_tokens_details", {}).get("cached_tokens", 0) < 320 for usage in usages) == 8


def test_the_batch_stays_full_and_few_lines_wait(batch, source, monkeypatch):
    step, sizes = Engine.step, []

    def watched(engine):
        sizes.append(len(engine.scheduler.running) + len(engine.scheduler.waiting))
        return step(engine)

    monkeypatch.setattr(Engine, "step", watched)
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    write_lines(source, sampled(40))
    run = batch("--set", "max_num_seqs=4")
    sizes = sizes[1:]  # the warm-up's step
    tail = [size for size in sizes if size < 4]
    assert max(sizes) == 8
    assert sizes[len(sizes) - len(tail) :] == tail
    assert "20 of 40 lines, 0 failed, " in run.stderr
    assert "lines/s, 0:00:00 left" in run.stderr


def test_steps_are_as_long_beside_running_replies_as_without(batch, source, monkeypatch):
    schedule, steps = Scheduler.schedule, []

    def watched(scheduler):
        spans = schedule(scheduler)
        steps.append([len(span.tokens) for span in spans])
        return spans

    monkeypatch.setattr(Scheduler, "schedule", watched)
    write_lines(source, [request(i, prompt=f"{i:x}" * 300, max_tokens=9, ignore_eos=True) for i in range(9)])
    batch("--set", "num_threads=1")
    assert sum(steps[2]) == sum(steps[1]) > 300  # after the warm-up's
    assert steps[2][0] == 1


def test_a_terminal_gets_a_bar(batch, source, monkeypatch):
    monkeypatch.setattr(progress, "_BAR_SECONDS", 0)
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    write_lines(source, sampled(4))
    assert re.search(r"━.* 2 of 4 lines, 0 failed, .* lines/s, .* left", batch().stderr)


def test_it_needs_no_torchserve_java_web_stack_or_ray_and_reads_a_pipe(archive, output):
    script = "import sys; sys.modules.update(dict.fromkeys(['ts', 'aiohttp', 'ray'])); import tsllm.cli as c; c.main()"
    command = [sys.executable, "-c", script, "batch", archive, "--input", "/dev/stdin", "--output", output]
    options = {"input": json.dumps(GOOD), "text": True, "capture_output": True, "env": {"PATH": ""}}
    assert "pip install 'tsllm[ray]'" in subprocess.run([*command, "--ray-address", "auto"], **options).stderr
    assert subprocess.run(command, **options).returncode == 0
    assert list(read_results(output)) == ["good"]


def test_calls_of_the_actor_share_its_engine_and_keep_their_rows(batch, archive, source, output):
    requests = sampled(12)
    write_lines(source, requests)
    batch()
    actor = BatchActor(archive)
    tables = [{"request": [*map(json.dumps, requests[i::3]), None], "own": i} for i in range(3)]
    with ThreadPoolExecutor(3) as threads:
        answered = list(threads.map(actor, tables))
    for i, table in enumerate(answered):
        *results, missing = map(json.loads, table["result"])
        assert (table["own"], missing["error"]["code"]) == (i, "invalid_json_line")
        expected = [choices(output)[each["custom_id"]] for each in requests[i::3]]
        assert [result["response"]["body"]["choices"] for result in results] == expected
    with pytest.raises(TsllmError, match="needs a column named request"):
        actor({"prompt": ["Once"]})
    actor.close()
    with pytest.raises(TsllmError, match="closed"):
        actor(tables[0])


def test_a_failure_of_the_actors_engine_reaches_every_call(archive, monkeypatch):
    actor = BatchActor(archive)
    monkeypatch.setattr(Engine, "step", lambda engine: 1 / 0)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            actor({"request": [json.dumps(GOOD)]})
    actor.close()
