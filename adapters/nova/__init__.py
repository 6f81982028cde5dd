"""Standing in for nova-scheduler. Nothing here imports `nova`."""
