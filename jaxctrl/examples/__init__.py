"""Example plants, and the named experiments of the command line."""

from . import plants

__all__ = ["plants"]
