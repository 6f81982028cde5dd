"""The worker, which keeps its shard's host table up to date, decides requests and commits their claims."""
