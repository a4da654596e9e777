"""llama2.c's tokenizer.bin, as a Hugging Face tokenizer."""

import json
import struct
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from tsllm.errors import ModelError
from tsllm.utils.files import MAX_TEXT_FILE_BYTES

BOS, EOS = 1, 2
_SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}  # ids 0 to 2
_FIXED = [*_SPECIAL.values(), *(f"<0x{byte:02X}>" for byte in range(256))]
_ENTRY = struct.Struct("<fI")  # the score, and the length of the bytes that follow


def write_tokenizer(path: Path, size: int, folder: Path) -> None:
    pieces, scores = _read(path, size)
    ids = {piece: token_id for token_id, piece in enumerate(pieces)}
    merges = merges_by_score(dict([*zip(pieces, scores, strict=True)][len(_FIXED) :]))
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=_FIXED[0], byte_fallback=True))
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in _SPECIAL.values()])
    tokenizer.normalizer = normalizers.Prepend(" ")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(_SPECIAL, indent=2))


def merges_by_score(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins the adjacent pair whose result scores best. That is BPE, with merges in that order."""
    # Runs of spaces all score the same, and the leftmost pair wins a tie. So the longest run grows first.
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: (-scores[piece], -len(piece)))
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def _read(path: Path, size: int) -> tuple[list[str], list[float]]:
    if not path.is_file():
        raise ModelError(f"A llama2.c checkpoint needs its tokenizer.bin beside it, and there is no {path}.")
    pieces: list[str] = []
    scores = []
    try:
        with path.open("rb") as file:
            data, offset = file.read(MAX_TEXT_FILE_BYTES), 4  # past the length of the longest
        while offset < len(data) and len(pieces) <= size:
            score, length = _ENTRY.unpack_from(data, offset)
            offset += _ENTRY.size + length
            fixed = len(pieces) < len(_FIXED)
            pieces.append(_FIXED[len(pieces)] if fixed else data[offset - length : offset].decode())
            scores.append(score)
    except (OSError, struct.error, UnicodeDecodeError) as error:
        raise ModelError(f"{path} cannot be read as a llama2.c tokenizer: {error}.") from None
    if len(pieces) != size or offset != len(data) or size < len(_FIXED):
        raise ModelError(f"{path} does not hold the checkpoint's {size} tokens. Use the one that it was trained with.")
    return pieces, scores
