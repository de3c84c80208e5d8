"""Deliver reports to their channels, and receive the owner's Telegram messages."""
