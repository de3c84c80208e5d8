"""Tasks that belong together: the rows of a file, or the items of an --each."""
