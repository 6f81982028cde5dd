"""How long each simulated instance really takes to start, as against what the scheduler estimated."""

import random
from collections.abc import Callable
from typing import NamedTuple

from shardsched.engine.table.images import ImageTable
from shardsched.engine.table.startup_time import BYTES_PER_MEGABIT, BYTES_PER_MEGABYTE, startup_parameter
from shardsched.model.fleet import Node
from shardsched.model.images import BANDWIDTH, BASE_SECONDS, BASE_SPREAD, PULL_SPREAD, UNPACK_RATE
from shardsched.model.request import Request
from shardsched.planning.simulation.image_pulls import Network, Store
from shardsched.shards.state import ShardState


class _Host(NamedTuple):
    node: Node
    images: ImageTable
    store: Store
    base: float
    base_spread: float
    unpacking: float
    pull_spread: float


class Starts:
    """It must be made before anything is placed. An image that was on its way by then counts as there."""

    def __init__(self, shards: dict[str, ShardState], network: Network, seed: int) -> None:
        self._network, self._seed = network, seed
        self._found = {
            node.host: (state, node, tuple(state.hosts.images.on(node)))
            for state in shards.values()
            for node in state.hosts.nodes
        }
        self._hosts: dict[str, _Host] = {}

    def begin(self, instance: str, request: Request, host_name: str, started: Callable[[float], None]) -> int:
        """Gives the bytes that are pulled for it. `started` is called, now or later, with the time when it will run."""
        host = self._hosts.get(host_name) or self._hosts.setdefault(host_name, self._host(host_name))
        # By name, so that an instance has the same luck under each configuration.
        dice = random.Random(f"{self._seed} {instance}")
        base, luck = host.base * dice.lognormvariate(0, host.base_spread), dice.lognormvariate(0, host.pull_spread)
        layers = {
            digest: size
            for name in host.images.known(request)
            for digest, size in host.images.layers(name, host.node).items()
        }
        if size := sum((missing := host.store.missing(layers)).values()):
            on_the_link = size / host.store.bytes_a_second
            # The measured spread is of the whole pull, but the link's part is simulated, so unpacking takes it all.
            self._network.begin(host.store, missing, max(0, luck * (on_the_link + size / host.unpacking) - on_the_link))
        pulls = {pull for digest in layers if (pull := host.store.layers.get(digest))}
        times = [self._network.now]

        def unpacked(at: float) -> None:
            times.append(at)
            if len(times) > len(pulls):
                started(max(times) + base)

        for pull in pulls:
            if pull.ready_at is None:
                pull.waiting.append(unpacked)
            else:
                unpacked(pull.ready_at)
        if not pulls:
            started(self._network.now + base)
        return size

    def _host(self, name: str) -> _Host:
        state, node, held = self._found[name]
        images, settings = state.hosts.images, state.engine().rules.options
        base, base_spread, unpacking, pull_spread, usual = (
            startup_parameter(node.metadata, option, settings)
            for option in (BASE_SECONDS, BASE_SPREAD, UNPACK_RATE, PULL_SPREAD, BANDWIDTH)
        )
        known = images.known(Request((), {}, images=held))
        layers = dict.fromkeys(digest for image in known for digest in images.layers(image, node))
        store = Store((node.bandwidth_mbps or usual) * BYTES_PER_MEGABIT, layers)
        return _Host(node, images, store, base, base_spread, unpacking * BYTES_PER_MEGABYTE, pull_spread)
