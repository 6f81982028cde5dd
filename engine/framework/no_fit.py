"""The result of a search that found no host, from which the refusal message is built."""

from typing import NamedTuple

from shardsched.model.decision import FunnelStep, Refused
from shardsched.model.errors import escape_surrogates
from shardsched.model.requests.request import Request


class NoFit(NamedTuple):
    """Why the instance at `instance_index` found no host.

    A NoFit has no request id, so identical requests can share one.
    """

    shard: str
    instance_index: int
    funnel: tuple[FunnelStep, ...]  # The number of hosts left after each filter.
    reason: str
    remarks: tuple[str, ...] = ()  # Sentences to add to the message, such as a PostFilter plugin's advice.

    def with_remark(self, remark: str) -> "NoFit":
        return self._replace(remarks=(*self.remarks, escape_surrogates(remark)))

    def to_refusal(self, request: Request) -> Refused:
        message = ". ".join((f"{self._subject(request)}: {self.reason}", *self.remarks))
        return Refused(shard=self.shard, message=message, funnel=self.funnel)

    def _subject(self, request: Request) -> str:
        instance, count = request.instances[self.instance_index], len(request.instances)
        if not (change := request.change):
            which = f" (instance {self.instance_index + 1} of {count})" if count > 1 else ""
            return f"no host in shard {self.shard} for {instance}{which}"
        if change.kind != "reschedule" and request.host == change.current_host:
            return f"cannot resize {instance} on {change.current_host}, even counting the resources it has there"
        return f"no host in shard {self.shard} for the {change.kind} of {instance} from {change.current_host}"
