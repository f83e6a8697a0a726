"""The memory that a model needs, and the cache and steps that fit beside it."""
