"""From a checkpoint to a running engine: the choice of a runner, and the memory plan."""
