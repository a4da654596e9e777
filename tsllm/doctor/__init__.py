"""Everything that can be known to be wrong before weights load."""
