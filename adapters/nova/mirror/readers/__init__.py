"""In-memory caches of Nova's and Placement's tables, which are refreshed incrementally."""
