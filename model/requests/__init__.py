"""Types for requests, including resizes and the fields that adapters add."""
