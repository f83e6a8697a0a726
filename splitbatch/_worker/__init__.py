"""A worker group: the stages, the runtime and the transfer layer wired together."""
