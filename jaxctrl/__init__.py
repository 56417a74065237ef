"""Online control in JAX: controllers that learn to reject disturbances, and compiled regret
experiments."""

from importlib.metadata import version as _version

import lazy_loader as _lazy_loader

# The public names are in __init__.pyi. Each is imported when it is first used.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
__version__ = _version("jaxctrl")
