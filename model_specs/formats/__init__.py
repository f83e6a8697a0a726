"""Number formats: the one that a checkpoint is stored in, and the one that it runs in."""
