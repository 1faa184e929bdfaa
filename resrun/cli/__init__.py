"""The commands' front. It parses, calls a job, and prints."""
