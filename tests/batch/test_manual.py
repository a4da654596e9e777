"""The commands of docs/scaling.md that need no cluster, with a tiny model in place of the hub's."""

import re
import subprocess

from support.batch_files import read_results
from support.commands import run_tsllm
from support.models import ROOT, SMOL


def test_the_first_job(model, tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "scaling.md").read_text(), re.DOTALL)
    (block,) = (each for each in blocks if "cat > requests.jsonl" in each)
    setup, command = block.split("\ntsllm ")
    subprocess.run(["sh", "-ec", setup], cwd=tmp_path, check=True)
    assert run_tsllm(*command.replace(SMOL, str(model)).split(), cwd=tmp_path).returncode == 0
    results = read_results(tmp_path / "results.jsonl")
    assert {name: each["response"]["status_code"] for name, each in results.items()} == {"a": 200, "b": 200}
