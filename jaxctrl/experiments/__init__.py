"""Batches of runs, their storage and plots, example plants, and the named experiments."""
