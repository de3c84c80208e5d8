"""Decide when model calls may start, to use a provider's rate limit fully and seldom exceed it. Start at `limiter`."""
