"""Tasks that come after other tasks."""
