"""Simulates each instance's actual start-up time, which varies randomly around the scheduler's estimate."""

import random
from collections.abc import Callable
from typing import NamedTuple

from shardsched.engine.table.images import ImageTable
from shardsched.engine.table.startup_time import BYTES_PER_MEGABIT, BYTES_PER_MEGABYTE, startup_parameter
from shardsched.model.fleet import Node
from shardsched.model.images import BANDWIDTH, BASE_SECONDS, BASE_SPREAD, PULL_SPREAD, UNPACK_RATE
from shardsched.model.request import Request
from shardsched.planning.simulation.image_pulls import LayerStore, Network
from shardsched.shards.state import ShardState


class _Host(NamedTuple):
    node: Node
    images: ImageTable
    store: LayerStore
    base: float
    base_spread: float
    unpack_rate: float
    pull_spread: float


class StartupSimulator:
    """Simulates starts. Create it before placing anything, because it treats images already being pulled as present."""

    def __init__(self, shards: dict[str, ShardState], network: Network, seed: int) -> None:
        self._network, self._seed = network, seed
        self._initial_state = {
            node.host: (state, node, tuple(state.hosts.images.on(node)))
            for state in shards.values()
            for node in state.hosts.nodes
        }
        self._hosts: dict[str, _Host] = {}

    def begin(self, instance: str, request: Request, host_name: str, started: Callable[[float], None]) -> int:
        """Start an instance and return the bytes pulled. `started` is called, maybe later, with its ready time."""
        host = self._hosts.get(host_name) or self._hosts.setdefault(host_name, self._host(host_name))
        # The seed includes the name, so that an instance gets the same random factors under each configuration.
        rng = random.Random(f"{self._seed} {instance}")
        base, pull_factor = host.base * rng.lognormvariate(0, host.base_spread), rng.lognormvariate(0, host.pull_spread)
        images = (host.images.layers(name, host.node) for name in host.images.known(request))
        layers = {digest: size for image in images for digest, size in image.items()}
        if size := sum((missing := host.store.missing(layers)).values()):
            download_seconds = size / host.store.bytes_per_second
            # The measured variation covers the whole pull. Downloads are exact, so it is all applied to unpacking.
            pull_seconds = pull_factor * (download_seconds + size / host.unpack_rate)
            self._network.begin(host.store, missing, max(0, pull_seconds - download_seconds))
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
        state, node, present = self._initial_state[name]
        images, settings = state.hosts.images, state.engine().rules.options
        base, base_spread, unpack_rate, pull_spread, default_mbps = (
            startup_parameter(node.metadata, option, settings)
            for option in (BASE_SECONDS, BASE_SPREAD, UNPACK_RATE, PULL_SPREAD, BANDWIDTH)
        )
        known = images.known(Request((), {}, images=present))
        layers = dict.fromkeys(digest for image in known for digest in images.layers(image, node))
        store = LayerStore((node.bandwidth_mbps or default_mbps) * BYTES_PER_MEGABIT, layers)
        return _Host(node, images, store, base, base_spread, unpack_rate * BYTES_PER_MEGABYTE, pull_spread)
