"""Read-only views for the owner: status, health, the inbox, logs, spend and upcoming slots."""
