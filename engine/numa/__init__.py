"""Chooses the exact CPUs, memory and devices that an instance gets on a host. Sets of CPUs are integer bit masks."""
