"""The database, its migrations and its queries."""
