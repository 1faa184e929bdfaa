"""One HTML page about a job. Its size, and the memory to make it, do not grow with the job."""
