"""nova-scheduler's periodic jobs."""
