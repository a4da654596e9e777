import pytest

from tsllm.loading.step_tokens import default_tokens


@pytest.mark.parametrize(
    ("threads", "dense", "with_experts"),
    [
        (2, (144, 576), (288, 1152)),
        (8, (576, 2304), (576, 2304)),
        (16, (576, 2304), (1024, 4096)),
        (32, (1024, 4096), (2048, 4096)),
        (192, (2048, 4096), (2048, 4096)),
        (None, (2048, 8192), (2048, 8192)),
    ],
)
def test_a_step_grows_again_where_threads_would_starve(threads, dense, with_experts):
    assert default_tokens(threads, 64) == dense
    assert default_tokens(threads, 64, has_experts=True) == with_experts


@pytest.mark.parametrize("threads", [1, 64, None])
def test_a_step_has_room_for_twice_the_sequences(threads):
    assert default_tokens(threads, 2000) == (4000, 16000)
