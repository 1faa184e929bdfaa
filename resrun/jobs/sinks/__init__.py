"""Where a job's results go: text, arrays, sorted copies, a report."""
