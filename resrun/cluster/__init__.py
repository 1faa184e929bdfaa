"""`system.ranks.Ranks` for several processes, through MPI. `launch` is all that a single process imports."""
