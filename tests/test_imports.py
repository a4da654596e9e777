import subprocess
import sys

from tsllm.archive.builder import Build, Recipe

SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["ts", "pydantic", "aiohttp", "typer", *sys.argv[2:]]))
from tsllm import LLM, SamplingParams
print(len(LLM(sys.argv[1]).generate("Hello", SamplingParams(max_tokens=3, ignore_eos=True))[0].token_ids))
"""


def test_the_engine_generates_without_the_serving_stack(tiny_text, tmp_path):
    """A folder needs transformers for its tokenizer, which an archive holds ready."""
    archive = Build(Recipe(str(tiny_text), "m", store=tmp_path, zipped=False)).write()
    for arguments in ([archive, "torch", "transformers"], [tiny_text, "torch"]):
        assert subprocess.check_output([sys.executable, "-I", "-c", SCRIPT, *arguments], text=True) == "3\n"


QUIET = """
import importlib, multiprocessing, os, pkgutil, threading, torch, tsllm
forks = []
os.register_at_fork(before=lambda: forks.append(1))
for module in pkgutil.walk_packages(tsllm.__path__, "tsllm."):
    if not module.name.endswith(("__main__", "archive.entry", "libtsllm")):
        importlib.import_module(module.name)
print(multiprocessing.get_start_method(allow_none=True), forks, torch.cuda.is_initialized())
"""


def test_importing_sets_no_start_method_never_forks_and_leaves_cuda_alone():
    assert subprocess.check_output([sys.executable, "-I", "-c", QUIET], text=True) == "None [] False\n"


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tsllm", "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "torch", "aiohttp", "pydantic", "huggingface_hub", "yaml"}
