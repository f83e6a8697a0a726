"""What `run` does, and what it keeps in the home folder."""
