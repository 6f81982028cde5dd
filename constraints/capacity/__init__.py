"""Constraints on a host's free resources, CPUs and devices."""
