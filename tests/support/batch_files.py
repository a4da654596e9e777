"""Batch files, and the processes that answer them."""

import json
import subprocess
import sys
import time

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.models import save_tiny
from tsllm.archive.builder import Build, Recipe

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def save_byte_model(folder):
    """With a token for each byte, so that it loads in milliseconds."""
    save_tiny(folder, vocab_size=257, eos_token_id=256)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def build_folder(model, store, name="tiny", **options):
    """An archive, with which a new process imports neither torch nor transformers."""
    return Build(Recipe(str(model), name, store=store, zipped=False, **options)).write()


def request(custom_id, url=COMPLETIONS, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def sampled(count, max_tokens=8):
    """Chats and completions of several lengths, each with a seed."""
    requests = []
    for i in range(count):
        options = {"seed": i, "temperature": 1, "max_tokens": max_tokens + i % 5, "ignore_eos": True}
        options["return_token_ids"] = True
        chat = {"url": CHAT, "messages": [{"role": "user", "content": f"Question {i}"}]}
        requests.append(request(f"r{i}", **(chat if i % 2 else {"prompt": f"Story {i}"}), **options))
    return requests


def write_lines(path, lines):
    path.write_text("".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines))
    return path


def read_results(path):
    """By custom_id, of which none may occur twice."""
    results = [json.loads(line) for line in path.read_text().splitlines()]
    by_id = {result["custom_id"]: result for result in results}
    assert len(by_id) == len(results)
    return by_id


def choices(path):
    return {name: result["response"]["body"]["choices"] for name, result in read_results(path).items()}


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def start_batch(model, source, output, *flags, env=None):
    command = [sys.executable, "-m", "tsllm", "batch", model, "--input", source, "--output", output, *flags]
    return subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, env=env)


def wait_until(condition, process):
    deadline = time.monotonic() + 600
    while not (value := condition()):
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return value
