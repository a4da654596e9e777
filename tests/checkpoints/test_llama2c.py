"""llama2.c files, written here from the format's description, against a forward that rotates adjacent pairs."""

import struct

import numpy as np
import pytest

from support.models import ROOT
from tsllm import LLM, SamplingParams
from tsllm.archive.builder import Build, Recipe
from tsllm.bench.quality import PROSE, all_logits
from tsllm.checkpoints.formats.llama2c_tokenizer import write_tokenizer
from tsllm.errors import ModelError
from tsllm.text.tokenizer.tokenizer import Tokenizer

DIM, HIDDEN, LAYERS, HEADS, KV_HEADS, POSITIONS, GROUP = 48, 80, 2, 4, 2, 64, 32
HEAD = DIM // HEADS
PIECES = [b"<unk>", b"\n<s>\n", b"\n</s>\n", *(b"<0x%02X>" % i for i in range(256)), b" ", b"a", b"b", b"ab", b" ab"]
REAL_TOKENIZER = ROOT.parent / "shared/data/llama2c-tokenizer.bin"


def write_checkpoint(folder, version, tied, seed=0):
    """Returns the weights that the file stands for."""
    rng, kv, vocab = np.random.default_rng(seed), KV_HEADS * HEAD, len(PIECES)
    shapes = {"wq": (DIM, DIM), "wk": (kv, DIM), "wv": (kv, DIM), "wo": (DIM, DIM), "norm": (DIM,), "ffn_norm": (DIM,)}
    shapes = {
        k: (LAYERS, *v) for k, v in (shapes | {"w1": (HIDDEN, DIM), "w2": (DIM, HIDDEN), "w3": (HIDDEN, DIM)}).items()
    }
    shapes |= {
        "embedding": (1, vocab, DIM),
        "head": (1, vocab, DIM),
        "final_norm": (1, DIM),
        "unused": (POSITIONS, HEAD),
    }
    w = {name: rng.normal("norm" in name, 0.2, shape).astype("<f4") for name, shape in shapes.items()}
    sizes = DIM, HIDDEN, LAYERS, HEADS, KV_HEADS
    if version == 0:
        data = struct.pack("<7i", *sizes, vocab if tied else -vocab, POSITIONS)
        order = "embedding norm wq wk wv wo ffn_norm w1 w2 w3 final_norm unused"
    else:
        data = struct.pack("<Ii7iBi", 0x616B3432, version, *sizes, vocab, POSITIONS, tied, GROUP * (version == 2))
        data, order = data.ljust(256, b"\0"), "norm ffn_norm final_norm embedding wq wk wv wo w1 w2 w3"
    for name in order.split() + ["head"] * (not tied):
        for tensor in w[name]:
            if version == 2 and tensor.ndim == 2:
                groups = tensor.reshape(-1, GROUP)
                scales = abs(groups).max(1, keepdims=True) / np.float32(127)
                values = np.round(groups / scales).astype("i1")
                groups[:] = values * scales
                data += values.tobytes() + scales.tobytes()
            else:
                data += tensor.tobytes()
    (folder / "stories.bin").write_bytes(data)
    entries = (struct.pack("<fI", -index, len(piece)) + piece for index, piece in enumerate(PIECES))
    (folder / "tokenizer.bin").write_bytes(struct.pack("<I", 6) + b"".join(entries))
    return w | ({"head": w["embedding"]} if tied else {})


def forward(w, ids):
    def norm(x, weight):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight

    def rotate(x):
        turn = np.exp(1j * np.arange(len(ids))[:, None, None] * 1e4 ** -(np.arange(0, HEAD, 2) / HEAD))
        return (x.reshape(len(ids), -1, HEAD).view(complex) * turn).view(float)

    x = w["embedding"][0][ids].astype(float)
    for i in range(LAYERS):
        h = norm(x, w["norm"][i])
        q, k = rotate(h @ w["wq"][i].T), rotate(h @ w["wk"][i].T).repeat(HEADS // KV_HEADS, 1)
        v = (h @ w["wv"][i].T).reshape(len(ids), -1, HEAD).repeat(HEADS // KV_HEADS, 1)
        weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k) / np.sqrt(HEAD)))
        x += np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v).reshape(-1, DIM) @ w["wo"][i].T
        h = norm(x, w["ffn_norm"][i])
        gate = h @ w["w1"][i].T
        x += (gate / (1 + np.exp(-gate)) * (h @ w["w3"][i].T)) @ w["w2"][i].T
    return norm(x, w["final_norm"][0]) @ w["head"][0].T


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("version", [0, 1, 2])
def test_versions(version, tied, tmp_path):
    weights, ids = write_checkpoint(tmp_path, version, tied), list(range(1, 260, 11))
    archive = Build(Recipe(str(tmp_path / "stories.bin"), "m", store=tmp_path)).write()
    for source in (tmp_path / "stories.bin", archive):
        np.testing.assert_allclose(all_logits(LLM(source), ids), forward(weights, ids), atol=2e-4)


def test_a_text_ends_where_the_next_would_begin(tmp_path):
    write_checkpoint(tmp_path, 0, True)
    (output,) = LLM(tmp_path / "stories.bin").generate("ab é", SamplingParams(logit_bias={1: 100}))
    assert output.prompt_token_ids == [1, PIECES.index(b" ab"), PIECES.index(b" "), 0xC3 + 3, 0xA9 + 3]
    assert (output.token_ids, output.text, output.finish_reason) == ([1], "", "stop")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("stories.bin", lambda data: data[:-4], "calls for .* bytes"),
        ("stories.bin", lambda data: b"hello", "does not describe a model"),
        ("stories.bin", lambda data: b"GGUF" + data, "GGUF"),
        ("stories.bin", lambda data: data[:4] + b"\x07" + data[5:], "version is 7"),
        ("tokenizer.bin", lambda data: data[:-11], "does not hold the checkpoint's 264 tokens"),
        ("tokenizer.bin", lambda data: data[:-6], "cannot be read"),
    ],
)
def test_damage(name, damage, message, tmp_path):
    write_checkpoint(tmp_path, 1, True)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path / "stories.bin")


@pytest.mark.skipif(not REAL_TOKENIZER.exists(), reason="llama2.c's own tokenizer.bin is not at hand")
def test_the_real_tokenizer_merges_by_best_score(tmp_path):
    data, offset, vocabulary = REAL_TOKENIZER.read_bytes(), 4, {}
    for token_id in range(32000):
        score, length = struct.unpack_from("<fI", data, offset)
        vocabulary[data[offset + 8 : (offset := offset + 8 + length)]] = score, token_id

    def encode(text):
        parts = []
        for character in map(str.encode, " " + text):
            parts += [character] if character in vocabulary else [b"<0x%02X>" % byte for byte in character]
        while pairs := [
            (vocabulary[p][0], -i) for i in range(len(parts) - 1) if (p := parts[i] + parts[i + 1]) in vocabulary
        ]:
            at = -max(pairs)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        return [1, *(vocabulary[part][1] for part in parts)]

    write_tokenizer(REAL_TOKENIZER, 32000, tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("I believe the meaning of life is") == [1, 306, 4658, 278, 6593, 310, 2834, 338]
    for text in [*PROSE.read_text().split(". ")[:12], "naïve 日本語 🦙\n\tx", "a" + " " * 21 + "b", " lead", "1234.5"]:
        assert tokenizer.encode(text) == encode(text)
        assert tokenizer.decode(encode(text)[1:]) == text
