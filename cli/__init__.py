"""Commands, and the wiring of the parts."""
