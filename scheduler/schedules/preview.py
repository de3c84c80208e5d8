"""The old place of `schedules.preview`."""

from .schedules import preview as preview
