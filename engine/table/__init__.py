"""A shard's hosts as NumPy columns."""
