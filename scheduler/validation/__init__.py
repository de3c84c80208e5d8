"""Read input from outside, and say what is wrong with it."""
