"""The base classes and protocols that plugins implement."""
