"""Adapters for other systems: Nova, Kubernetes and the Linux sysfs."""
