"""Label selectors, taints, and counts of labelled instances by topology domain."""
