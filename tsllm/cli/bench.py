"""tsllm bench"""


def bench() -> None:
    pass
