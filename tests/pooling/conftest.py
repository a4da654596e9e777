import pytest

from support.embedders import MARCO, MINILM
from tsllm import LLM


@pytest.fixture(scope="session")
def minilm():
    return LLM(MINILM)


@pytest.fixture(scope="session")
def marco():
    return LLM(MARCO)
