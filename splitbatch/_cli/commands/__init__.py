"""The commands: their arguments, their help, and what each does."""
