"""Plain data types that every other package shares. This package does no I/O."""
