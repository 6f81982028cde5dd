"""Taints, matching by labels, and counts of labelled instances by topology domain."""
