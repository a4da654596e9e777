"""Encoders on the GPU runner: two-sided windows, position biases, layer norms before a block, and a last projection."""

import pytest

from support.embedders import save_embedder
from support.gpus import compare, weights_of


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
