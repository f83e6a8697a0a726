"""Vision towers, which are transformers' own modules, and what they give the decoder."""
