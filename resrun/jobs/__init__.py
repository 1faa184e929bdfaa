"""Each command's work, as one function of a request."""
