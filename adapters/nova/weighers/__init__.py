"""The weighers that read what only Nova reports or asks. They skip native requests."""
