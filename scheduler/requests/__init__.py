"""What callers ask for: create, change, look up and run, within their rights."""
