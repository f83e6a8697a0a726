"""Runs transformers' own modules on our paged attention, for models that have no family file."""
