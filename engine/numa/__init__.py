"""Choosing the exact CPUs, memory and devices on a host."""
