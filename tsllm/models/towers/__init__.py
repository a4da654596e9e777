"""Vision towers and their projectors, described as data."""
