"""Several processes on one job, through MPI. `launch` and `ranks` are all that a single process imports."""
