"""The changelog, and the view of a shard that a worker refreshes from it."""
