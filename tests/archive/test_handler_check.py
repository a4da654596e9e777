import pytest

from support.commands import run_tsllm
from support.models import ROOT
from tsllm.archive.files import Files
from tsllm.archive.handler_check import check_handler
from tsllm.archive.handler_imports import check_imports

METHOD = "\n    def {}(self, data): pass"
PASSES_ON = "class A(TextHandler):\n    def preprocess(self, data): return super().preprocess(data)"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class A(TextHandler):" + METHOD.format("preprocess"), "A replaces preprocess of TextHandler"),
        (
            "from t import ClassifierHandler as C\nclass A(C): pass\nclass B(A):" + METHOD.format("inference"),
            "B replaces",
        ),
        ("class A(tsllm.handlers.GenerationHandler):" + METHOD.format("handle"), "A replaces handle"),
        ("class A(GenerationHandler):" + METHOD.format("initialize"), "does not load the model"),
        ("class A(EmbeddingHandler):" + METHOD.format("postprocess"), "A replaces postprocess"),
        ("class A(BaseHandler): pass", "has no engine"),
    ],
)
def test_mistakes(source, message):
    (finding,) = check_handler(source.encode())
    assert (finding.level, message in finding.message) == ("error", True)


def test_a_method_that_passes_the_batch_on_is_only_a_warning():
    (finding,) = check_handler(PASSES_ON.encode())
    assert finding.level == "warning"


def test_the_examples_have_none():
    assert [finding for path in (ROOT / "examples").glob("*.py") for finding in check_handler(path.read_bytes())] == []


@pytest.mark.parametrize(
    ("source", "is_fine"),
    [
        ("from tsllm import LLM, SamplingParams, errors\nimport tsllm.handlers as h, json", True),
        ("from tsllm.errors import *\nfrom tsllm.handlers import RequestCancelled", True),
        ("try:\n import tsllm.door\nexcept ImportError: pass", True),
        ("from tsllm.errors import Gone", False),
        ("def f():\n import tsllm.door", False),
        ("from package import first", False),
    ],
)
def test_imports_of_what_tsllm_does_not_have(source, is_fine, tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/first.py").write_text("import h\nfrom . import second")
    (tmp_path / "package/second.py").write_text("import tsllm.door")
    (tmp_path / "h.py").write_text(source)
    assert len(list(check_imports(Files(tmp_path), "h.py"))) == (not is_fine)


def test_the_build_and_the_doctor_warn(tiny_text, tmp_path):
    (tmp_path / "h.py").write_text(f"from tsllm.handlers import TextHandler\n{PASSES_ON}")
    built = run_tsllm("build", tiny_text, "--handler", "h.py", "--output", "new/llm-2.mar", cwd=tmp_path)
    assert (built.returncode, "GenerationHandler" in built.stderr) == (0, True)
    assert "A replaces preprocess" in run_tsllm("doctor", "new/llm-2.mar", cwd=tmp_path).stdout
