"""Everything that runs a turn: the worker pool, its pipe protocol, the agents and their tools."""
