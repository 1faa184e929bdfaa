"""The network as data: ops, their shape rules, and passes that rewrite a graph."""
