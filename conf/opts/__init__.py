"""The definitions of the configuration options."""
