"""Simulates each instance's actual start-up time, which varies randomly around the scheduler's estimate."""

import random
from collections.abc import Callable
from typing import NamedTuple

from shardsched.engine.table.images import ImageTable
from shardsched.engine.table.startup_time import BYTES_PER_MEGABIT, BYTES_PER_MEGABYTE, startup_parameter
from shardsched.model.hosts.fleet import Node
from shardsched.model.hosts.images import BANDWIDTH, BASE_SECONDS, BASE_SPREAD, PULL_SPREAD, UNPACK_RATE
from shardsched.model.requests.request import Request
from shardsched.planning.simulation.image_pulls import LayerStore, RegistryNetwork
from shardsched.shards.state.shard_state import ShardState


class _SimulatedHost(NamedTuple):
    node: Node
    images: ImageTable
    store: LayerStore
    base_seconds: float  # The start-up time without a pull.
    base_spread: float  # Each spread is the sigma of a log-normal random factor.
    unpack_rate: float  # In bytes per second.
    pull_spread: float


class StartupSimulator:
    """Simulates the image pulls and the start of each placed instance.

    Create the simulator before placing anything. The constructor treats every image in the host tables as already
    pulled, but a placement adds its images to those tables as soon as the pulls begin.
    """

    def __init__(self, shards: dict[str, ShardState], network: RegistryNetwork, seed: int) -> None:
        self._network, self._seed = network, seed
        self._initial_state = {
            node.host: (state, node, tuple(state.hosts.images.on_node(node)))
            for state in shards.values()
            for node in state.hosts.nodes
        }
        self._hosts: dict[str, _SimulatedHost] = {}

    def begin(self, instance: str, request: Request, host_name: str, on_ready: Callable[[float], None]) -> int:
        """Start an instance and return the bytes pulled. `on_ready` gets the ready time as soon as that is known."""
        host = self._hosts.get(host_name) or self._hosts.setdefault(host_name, self._build_host(host_name))
        # Seed by instance name, so that an instance gets the same random factors under each scheduler configuration.
        rng = random.Random(f"{self._seed} {instance}")
        base_seconds = host.base_seconds * rng.lognormvariate(0, host.base_spread)
        pull_factor = rng.lognormvariate(0, host.pull_spread)
        images = (host.images.layers(name, host.node) for name in host.images.known_names(request))
        layers = {digest: size for image in images for digest, size in image.items()}
        missing = {digest: size for digest, size in layers.items() if digest not in host.store.layers}
        if missing_bytes := sum(missing.values()):
            download_seconds = missing_bytes / host.store.bytes_per_second
            # The random factor applies to the whole pull: downloading and unpacking. `RegistryNetwork` simulates the
            # download time itself, so all of the variation is put into the unpacking time.
            pull_seconds = pull_factor * (download_seconds + missing_bytes / host.unpack_rate)
            self._network.start_pull(host.store, missing, max(0, pull_seconds - download_seconds))
        pulls = {pull for digest in layers if (pull := host.store.layers.get(digest))}
        ready_times = [self._network.now]

        def on_unpacked(at: float) -> None:
            ready_times.append(at)
            if len(ready_times) > len(pulls):  # The list has its initial entry plus a time for every pull.
                on_ready(max(ready_times) + base_seconds)

        for pull in pulls:
            if pull.ready_at is None:
                pull.callbacks.append(on_unpacked)
            else:
                on_unpacked(pull.ready_at)
        if not pulls:
            on_ready(self._network.now + base_seconds)
        return missing_bytes

    def _build_host(self, name: str) -> _SimulatedHost:
        state, node, image_names = self._initial_state[name]
        images, settings = state.hosts.images, state.engine().rules.options
        base_seconds, base_spread, unpack_rate, pull_spread, default_mbps = (
            startup_parameter(node.metadata, option, settings)
            for option in (BASE_SECONDS, BASE_SPREAD, UNPACK_RATE, PULL_SPREAD, BANDWIDTH)
        )
        known_images = images.known_names(Request((), {}, images=image_names))
        layers = dict.fromkeys(digest for image in known_images for digest in images.layers(image, node))
        store = LayerStore((node.bandwidth_mbps or default_mbps) * BYTES_PER_MEGABIT, layers)
        return _SimulatedHost(
            node, images, store, base_seconds, base_spread, unpack_rate * BYTES_PER_MEGABYTE, pull_spread
        )
