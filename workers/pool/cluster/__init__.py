"""Workers on a Ray cluster.

    leader                gateway process              node
    link.py ── socket ──► gateway.py, Relay ── Ray ──► Actor ── pipe ──► the same worker as a local one
                                                         └── deadlines ──► keeper.py

Only the gateway and the node import Ray. Its calls can block, and it ends a process that has lost the cluster's head.
"""
