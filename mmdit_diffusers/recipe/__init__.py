"""Every value that affects a run's weights: how it is chosen, and how older runs get theirs."""
