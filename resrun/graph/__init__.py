"""The network as data: ops, their shape rules, its head, and the passes over it."""
