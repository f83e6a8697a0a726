"""Benchmarks of which models run, on what, and how well."""
