"""The read-only listener: health, metrics and the status page."""
