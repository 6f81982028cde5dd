"""The scheduling cycle, which runs the plugins of a profile (a named scheduling configuration)."""
