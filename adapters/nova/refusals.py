"""Exceptions that reject a scheduling call from Nova."""


class Refusal(Exception):
    """No host can take the request. The message is shown to the tenant, so it names no other host or tenant."""


class Unsupported(Refusal):
    """The request needs a feature that is not implemented. The message names the feature."""
