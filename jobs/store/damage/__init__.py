"""Finds damage in a stored job, and repairs it."""
