import subprocess
import sys

from tsllm.utils.scratch import scratch_folder

KILLED = """
import os, pathlib, sys
from tsllm.utils.scratch import scratch_folder
with scratch_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "weights").touch()
    os.kill(os.getpid(), 9)
"""


def test_only_the_folder_of_a_dead_process_is_cleared(tmp_path):
    (kept := tmp_path / "tsllm-somebody-elses").mkdir()
    (link := tmp_path / "tsllm-link.scratch").symlink_to(kept)
    with scratch_folder(tmp_path) as live:
        subprocess.run([sys.executable, "-c", KILLED, tmp_path], check=False)
        assert len(list(tmp_path.glob("*/weights"))) == 1
        with scratch_folder(tmp_path) as new:
            assert set(tmp_path.iterdir()) == {kept, link, live, new}
    assert set(tmp_path.iterdir()) == {kept, link}
