"""nova-scheduler's RPC API and its versioned objects."""
