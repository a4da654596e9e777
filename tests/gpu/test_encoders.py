"""Encoders on the GPU runner: two-sided windows, position biases, layer norms before a block, and a last projection."""

import pytest

from support.embedders import save_embedder
from support.faults import plant
from support.gpus import compare, open_gpu, weights_of
from tsllm.errors import UnsuitedError
from tsllm.runners.gpu.check import KernelCheck
from tsllm.runners.gpu.kernels import attention, norms
from tsllm.runners.gpu.model import GpuModel
from tsllm.runners.gpu.parts import Parts


def whole(sequences):
    for sequence in sequences:
        sequence.whole_runs = (range(len(sequence.tokens)),)


@pytest.mark.parametrize(
    "family",
    [
        "mpnet",
        "modernbert",
        *(
            pytest.param(family, marks=pytest.mark.large)
            for family in ("distilbert", "nomic_bert", "gte", "gemma3_text", "embedding_gemma2_text")
        ),
    ],
)
def test_it_gives_the_hidden_states_of_the_reference(family, gpu, tmp_path):
    save_embedder(tmp_path, family, vocab_size=99, num_attention_heads=2)
    assert compare(gpu, weights_of(tmp_path, task="embed"), [(40, 7, 1)], change=whole).max() < 1e-3


@pytest.mark.large
@pytest.mark.parametrize(
    ("family", "module", "right", "wrong"),
    [
        ("mpnet", attention, "tl.minimum(offset, BIAS_REACH))", "tl.minimum(-offset, BIAS_REACH))"),
        ("modernbert", attention, "last_seen = tl.load(horizons + row)", "last_seen = tl.load(horizons + row) - 1"),
        ("modernbert", norms, "next_eps, next_bias, columns", "next_eps, None, columns"),
    ],
)
def test_the_check_at_load_catches_a_fault(family, module, right, wrong, tmp_path, monkeypatch):
    save_embedder(tmp_path, family, vocab_size=99, num_attention_heads=1, hidden_size=32)
    model = GpuModel(Parts(open_gpu("bfloat16"), weights_of(tmp_path, task="embed")))
    plant(monkeypatch, tmp_path, module, right, wrong)
    with pytest.raises(UnsuitedError, match="differ"):
        KernelCheck(model, 64).confirm()
