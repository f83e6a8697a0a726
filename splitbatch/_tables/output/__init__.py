"""From a job's output rows to a file."""
