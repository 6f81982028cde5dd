"""The scheduling cycle, which runs a profile's plugins."""
