"""Checks whether the router could answer requests, and decides whether it should take them."""
