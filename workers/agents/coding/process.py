"""Where `doctor` imports `find` from."""

from .program import find

__all__ = ["find"]
