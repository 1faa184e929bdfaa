"""What knows nothing of networks or images: the machine's limits, files, text, threads and ranks."""
