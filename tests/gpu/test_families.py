"""The native families against the reference, through recorded steps."""

import pytest

from support.families import NATIVE, REPEATS, in_ci_unless, save_family
from support.gpus import compare, weights_of

# Past the window and across the edges of blocks, in a mixed step and then in one of single tokens.
STEPS = ((27, 4, 1), (1, 1, 1))


@pytest.mark.parametrize("family", in_ci_unless(REPEATS, NATIVE))
def test_it_matches_the_reference(family, gpu, tmp_path):
    save_family(tmp_path, family)
    assert compare(gpu, weights_of(tmp_path), STEPS).max() < 1e-3
