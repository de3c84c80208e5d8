"""Limits on money and tokens: what is left of each, and what a call sets aside and is charged."""
