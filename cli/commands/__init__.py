"""Implements the commands. Each command is a function that takes the parsed arguments and returns an exit status."""
