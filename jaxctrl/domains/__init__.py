"""Convex sets, and projection onto them in a learner's metric."""
