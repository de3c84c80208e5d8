"""The old place of `agents.Choice`."""

from .agents import Choice as Choice
