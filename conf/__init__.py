"""Options, parsed once into frozen settings."""
