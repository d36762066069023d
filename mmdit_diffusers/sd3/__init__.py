"""Stable Diffusion 3 and 3.5 in diffusers' formats: reading them, and the names of their weights."""
