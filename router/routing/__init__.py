"""Chooses the shards for each request, and the order in which requests are sent."""
