"""Finding a faster model that is about as accurate: what to try, and how to compare it with the original."""
