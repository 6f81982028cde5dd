"""Exceptions that reject a scheduling call from Nova."""


class Refusal(Exception):
    """No host can take the request. The tenant sees the message, which must name no other host or tenant."""


class Unsupported(Refusal):
    """The request needs a feature that is not implemented. The message names the feature."""
