"""The read-only HTTP listener, which serves health, metrics and the status page."""
