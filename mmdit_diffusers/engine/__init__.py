"""The training loop and all that it needs, the same for every task."""
