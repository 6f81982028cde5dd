"""A module per family of commands. Each command takes the parsed arguments and returns an exit status."""
