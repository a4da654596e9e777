"""The parts of the checks at load. runners/gpu/check.py runs them."""
