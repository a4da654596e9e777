from pathlib import Path

import pytest

from support import probe
from support.dialects import XML_TEMPLATE
from support.gateway import KEY, serving
from support.models import save_tiny
from tsllm.archive.builder import Build, Recipe
from tsllm.settings import Settings

HOOKS = """
from tsllm.handlers import TextHandler

class Markup(TextHandler):
    def edit_reply(self, reply):
        if reply.startswith("!!"):
            raise KeyError("no shouting")
        return "<img src=x onerror=alert(1)><b>bold</b>\\x1b[2J"
"""


@pytest.fixture(scope="package")
def gateway(tmp_path_factory):
    """`long` has two slots and room for two more to wait. `markup` always says the same. `agent` follows a script."""
    folder = tmp_path_factory.mktemp("gateway")
    save_tiny(folder / "model", tokenizer=True, tie_word_embeddings=True, max_position_embeddings=32768)
    (folder / "hooks.py").write_text(HOOKS)
    (folder / "key").write_text(f"\ufeff{KEY}\r\n")
    archives = [
        Build(
            Recipe(str(folder / "model"), name, store=folder, handler=handler, settings=Settings.parse(settings))
        ).write()
        for name, handler, settings in (
            ("long", "text", {"max_num_seqs": 2}),
            ("markup", str(folder / "hooks.py"), {}),
            ("agent", str(Path(__file__).with_name("scripted_handler.py")), {"chat_template": XML_TEMPLATE}),
            ("probe", probe.HANDLER, probe.SETTINGS),
        )
    ]
    options = "--api-key-file", "key", "--max-waiting", "2", "--allowed-origins", "https://a.test:443/,http://b.test"
    with serving(folder, *archives, *options) as running:
        yield running
    assert KEY not in running.log
