"""Read-only queries for listings and the audit."""
