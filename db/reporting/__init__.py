"""Read-only queries for listings, the audit and the history."""
