"""The worker: keeps its shard's table fresh, decides and commits."""
