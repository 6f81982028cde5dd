"""Predicts where a host that does its own pinning, such as nova-compute, will put a guest.

The rest of `engine.numa` searches for the best layout. This package reproduces the host's own choice, even a poor one,
because the next guest has to fit into what that choice leaves.
"""
