"""Finds and locks the instances that group, affinity and spread rules count."""
