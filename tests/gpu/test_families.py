"""Every native family against the plain twin, through recorded steps."""

import pytest

from support.cards import compare, weights_of
from support.families import NATIVE, save_family

# Past the window and across the edges of blocks, in a mixed step and then in one of single tokens.
STEPS = ((27, 4, 1), (1, 1, 1))


@pytest.mark.parametrize("family", NATIVE)
def test_it_matches_the_twin(family, card, tmp_path):
    save_family(tmp_path, family)
    assert compare(card, weights_of(tmp_path), STEPS).max() < 1e-3
