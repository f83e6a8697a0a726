"""Benchmarks of jobs over tables, embeddings and images."""
