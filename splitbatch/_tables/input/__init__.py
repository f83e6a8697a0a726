"""From a job's input to its request rows."""
