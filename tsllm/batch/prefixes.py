"""An order of requests in which those that share a prefix are neighbours. It needs no tokenizer."""

import json
import zlib

from tsllm.batch.lines import Request

# The fields that decide a prompt's first tokens, in the order in which they do.
_FIELDS = ("tools", "system", "instructions", "instruction", "query", "messages", "prompt", "input", "documents")
_SEPARATE_CACHES = ("model", "cache_salt")
_LEAST_CHUNK = 32  # bytes, or about half a block of the KV cache


def prefix_key(request: Request) -> bytes:
    """A checksum for each chunk of the prompt, so that keys share a prefix where prompts do.

    Each chunk is an eighth as long as all before it, so a prompt of a megabyte has a key of 320 bytes.
    """
    body = request.body
    try:
        scope = json.dumps([request.route, *map(body.get, _SEPARATE_CACHES)]).encode()
        text = json.dumps([body[name] for name in _FIELDS if name in body], sort_keys=True).encode()
    except RecursionError:  # its route will refuse it
        return b""
    chunks, start = [scope], 0
    while start < len(text):
        chunks.append(text[start : (start := start + max(_LEAST_CHUNK, start // 8))])
    return b"".join(zlib.crc32(chunk).to_bytes(4) for chunk in chunks)
