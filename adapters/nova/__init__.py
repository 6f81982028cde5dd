"""A drop-in replacement for nova-scheduler. No module here imports the `nova` package."""
