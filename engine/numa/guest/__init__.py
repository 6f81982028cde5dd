"""Predicts the NUMA layout that a host which does its own pinning, such as nova-compute, will choose for a guest.

The rest of `engine.numa` searches for the best layout. This package reproduces the host's own choice, even a poor one,
because the next guest has to fit into the resources that remain.
"""
