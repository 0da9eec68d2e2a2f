"""Saving and loading."""

from betajax.io.documents import load, save

__all__ = ["load", "save"]
