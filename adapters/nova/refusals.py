"""Exceptions that reject a scheduling call from Nova."""

from typing import Self


class Refusal(Exception):
    """No host can take the request. The reason is for operators, and goes to the log and the history.

    The tenant sees `tenant_message`, which must name no option, host, shard, aggregate or other tenant.
    """

    def __init__(self, reason: str, tenant_message: str = "the server cannot be placed as requested") -> None:
        super().__init__(reason)
        self.tenant_message = tenant_message

    @classmethod
    def shown_to_tenant(cls, reason: str) -> Self:
        """Return a refusal whose reason the tenant may read, because it describes only the tenant's own request."""
        return cls(reason, reason)


class Unsupported(Refusal):
    """The request needs a feature that is not implemented. The reason names the feature."""
