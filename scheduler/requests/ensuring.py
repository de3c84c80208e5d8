"""The old place of `reconciler.ensure`."""

from .reconciler import ensure as ensure
