"""Example plants, and the named experiments of the command line."""
