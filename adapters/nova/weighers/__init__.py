"""The weighers that need data which only Nova provides. They skip native requests."""
