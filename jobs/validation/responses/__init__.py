"""Rows of the Responses API. Each is translated to a chat, and is one from there on."""
