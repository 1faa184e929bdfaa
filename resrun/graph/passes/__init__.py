"""Functions that make one graph from another, or find out something about its values."""
