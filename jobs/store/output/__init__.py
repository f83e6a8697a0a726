"""Stored results as the rows and bodies that users get."""
