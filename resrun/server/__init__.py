"""`resrun serve`: a model behind HTTP."""
