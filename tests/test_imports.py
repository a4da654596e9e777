import subprocess
import sys

SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["ts", "pydantic", "aiohttp", "typer", "torch", "transformers"]))
from tsllm import LLM, SamplingParams
print(len(LLM(sys.argv[1]).generate("Hello", SamplingParams(max_tokens=3, ignore_eos=True))[0].token_ids))
"""


def test_the_engine_generates_without_the_serving_stack(tiny_text):
    assert subprocess.check_output([sys.executable, "-I", "-c", SCRIPT, tiny_text], text=True) == "3\n"
