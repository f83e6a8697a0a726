"""A checkpoint's files: where they are, and what those beside config.json say."""
