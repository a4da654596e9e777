"""How many tokens a step holds by default."""

_PER_THREAD = 72  # enough for nearly full speed on a few threads
_ENOUGH = 576  # to pay for reading the weights; more would only lengthen the streams' pauses
_LEAST_PER_THREAD = 32  # with fewer, many threads have too few tasks between one wait and the next
_FOR_EXPERTS = 2  # each expert meets only its share of a step's tokens, and its weights are read all the same
_MOST = 2048
_GPU_TOKENS = 2048
_WITHOUT_STREAMS = 4
_MOST_WITHOUT_STREAMS = 4096  # on a CPU, whose working memory grows with it


def default_tokens(threads: int | None, sequences: int, *, has_experts: bool = False) -> tuple[int, int]:
    """The tokens in a step while streams are running, and while none is. `threads` is None on a GPU."""
    if threads:
        shares = threads * (_FOR_EXPERTS if has_experts else 1)
        usual = max(min(_PER_THREAD * shares, _ENOUGH), min(_LEAST_PER_THREAD * shares, _MOST))
        most = min(_WITHOUT_STREAMS * usual, _MOST_WITHOUT_STREAMS)
    else:
        usual, most = _GPU_TOKENS, _WITHOUT_STREAMS * _GPU_TOKENS
    return max(usual, 2 * sequences), max(most, _WITHOUT_STREAMS * 2 * sequences)
