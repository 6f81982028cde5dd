"""Administrator clients of the compute and Placement APIs."""

import time
import uuid
from dataclasses import dataclass

import requests

from stack.fleet import PROJECT, USER

TOKEN = "token-that-must-stay-secret"


class ApiError(Exception):
    def __init__(self, response):
        super().__init__(f"{response.request.method} {response.url}: {response.status_code} {response.text}")
        self.status = response.status_code


def eventually(read, accept=bool, timeout=60):
    """Poll `read()` and return its first accepted result. Nova finishes most work after it has replied."""
    deadline = time.monotonic() + timeout
    while not accept(result := read()):
        assert time.monotonic() < deadline, f"after {timeout} s, still {result!r}"
        time.sleep(0.2)
    return result


class _Api:
    """A thread-safe HTTP client."""

    def __init__(self, url, headers):
        self.url = url
        self._headers = headers

    def call(self, method, path, body=None):
        with requests.Session() as session:
            session.trust_env = False  # Ignore proxy settings.
            response = session.request(method, self.url + path, json=body, headers=self._headers, timeout=90)
        if not response.ok:
            raise ApiError(response)
        return response.json() if response.content else None

    def get(self, path):
        return self.call("GET", path)

    def is_up(self):
        try:
            self.get("/")
        except requests.ConnectionError:
            return False
        return True


class Placement(_Api):
    def __init__(self, url):
        super().__init__(url, {"X-Auth-Token": "admin", "OpenStack-API-Version": "placement 1.39"})

    def providers(self):
        """Return {uuid: name}."""
        return {found["uuid"]: found["name"] for found in self.get("/resource_providers")["resource_providers"]}

    def allocations(self, consumer):
        """Return {provider name: {resource class: amount}}."""
        held = self.get(f"/allocations/{consumer}")["allocations"]
        return {self.get(f"/resource_providers/{key}")["name"]: share["resources"] for key, share in held.items()}

    def all_allocations(self):
        """Return {consumer: {provider name: {resource class: amount}}}. This makes one call for each provider."""
        consumers = {}
        for provider, name in self.providers().items():
            for consumer, share in self.get(f"/resource_providers/{provider}/allocations")["allocations"].items():
                consumers.setdefault(consumer, {})[name] = share["resources"]
        return consumers

    def release(self, consumer):
        self.call("DELETE", f"/allocations/{consumer}")


@dataclass(frozen=True)
class Server:
    """A server's state at the time when it was read."""

    id: str
    status: str
    task: str | None
    host: str | None
    node: str | None
    image: str
    fault: str | None


class Compute(_Api):
    """The compute API.

    Each operation on a server waits until Nova has finished it, and returns the server's new state.
    """

    def __init__(self, url, image):
        identity = {"X-Auth-Token": TOKEN, "X-User-Id": USER, "X-Project-Id": PROJECT, "X-Roles": "admin,member,reader"}
        super().__init__(url, identity | {"OpenStack-API-Version": "compute 2.94"})
        self.image = image

    def new_flavor(self, name=None, *, vcpus=1, ram=512, disk=1, extra_specs=None):
        flavor = {"name": name or uuid.uuid4().hex, "vcpus": vcpus, "ram": ram, "disk": disk}
        created = self.call("POST", "/flavors", {"flavor": flavor})["flavor"]["id"]
        if extra_specs:
            self.call("POST", f"/flavors/{created}/os-extra_specs", {"extra_specs": extra_specs})
        return created

    def new_group(self, policy, **rules):
        group = {"name": policy, "policy": policy} | ({"rules": rules} if rules else {})
        return self.call("POST", "/os-server-groups", {"server_group": group})["server_group"]["id"]

    def new_aggregate(self, name, hosts=(), metadata=None):
        aggregate = self.call("POST", "/os-aggregates", {"aggregate": {"name": name}})["aggregate"]["id"]
        if metadata:
            self.set_aggregate_metadata(aggregate, metadata)
        for host in hosts:
            self.add_to_aggregate(aggregate, host)
        return aggregate

    def set_aggregate_metadata(self, aggregate, metadata):
        """Update an aggregate's metadata. A value of None removes its key."""
        self.call("POST", f"/os-aggregates/{aggregate}/action", {"set_metadata": {"metadata": metadata}})

    def add_to_aggregate(self, aggregate, host):
        self.call("POST", f"/os-aggregates/{aggregate}/action", {"add_host": {"host": host}})

    def services(self, binary="nova-compute"):
        """Return {host: service}."""
        return {service["host"]: service for service in self.get(f"/os-services?binary={binary}")["services"]}

    def update_service(self, host, **changes):
        """Update a compute service's `status` ("enabled" or "disabled") or `forced_down`."""
        self.call("PUT", f"/os-services/{self.services()[host]['id']}", changes)

    def servers(self, query="all_tenants=1"):
        return [_server(found) for found in self.get(f"/servers/detail?{query}")["servers"]]

    def show(self, server_id):
        return _server(self.get(f"/servers/{server_id}")["server"])

    def wait(self, server_id):
        return eventually(lambda: self.show(server_id), lambda found: found.status != "BUILD" and not found.task)

    def migrations(self, server):
        """Return the server's migrations, oldest first."""
        return sorted(self.get(f"/os-migrations?instance_uuid={server.id}")["migrations"], key=lambda move: move["id"])

    def boot(self, flavor, **options):
        """Boot a server. A refused server is returned with the status ERROR and a fault."""
        return self.wait(self._create(flavor, **options)["server"]["id"])

    def boot_many(self, flavor, count, **options):
        reservation = self._create(flavor, min_count=count, return_reservation_id=True, **options)["reservation_id"]
        # A server that is moving from the API database to its cell's can be missing from a listing.
        listed = eventually(lambda: self.servers(f"reservation_id={reservation}"), lambda found: len(found) == count)
        return [self.wait(server.id) for server in listed]

    def resize(self, server, flavor):
        return self.act(server, "resize", {"flavorRef": flavor})

    def migrate(self, server, host=None):
        return self.act(server, "migrate", {"host": host})

    def confirm(self, server):
        self.act(server, "confirmResize")
        return self._after_move(server)

    def revert(self, server):
        self.act(server, "revertResize")
        return self._after_move(server)

    def live_migrate(self, server, host=None):
        self.act(server, "os-migrateLive", {"host": host, "block_migration": "auto"})
        return self._after_move(server)

    def evacuate(self, server, host=None):
        self.act(server, "evacuate", {"host": host} if host else {})
        return self._after_move(server)

    def rebuild(self, server, image):
        return self.act(server, "rebuild", {"imageRef": image})

    def shelve(self, server):
        self.act(server, "shelve")
        # Offloading runs as a separate task, which clears the host last.
        return eventually(lambda: self.wait(server.id), lambda found: found.host is None)

    def unshelve(self, server, **destination):
        return self.act(server, "unshelve", destination or None)

    def delete(self, *servers):
        for server in servers:
            self.call("DELETE", f"/servers/{server.id}")
        deleted_ids = {server.id for server in servers}
        eventually(self.servers, lambda left: deleted_ids.isdisjoint(server.id for server in left))

    def act(self, server, action, arguments=None):
        self.call("POST", f"/servers/{server.id}/action", {action: arguments})
        return self.wait(server.id)

    def _after_move(self, server):
        final_statuses = {"completed", "confirmed", "done", "error", "failed", "reverted"}
        eventually(lambda: self.migrations(server)[-1]["status"], final_statuses.__contains__)
        return eventually(lambda: self.wait(server.id), lambda found: found.status != "VERIFY_RESIZE")

    def _create(self, flavor, *, image=None, hints=None, **fields):
        server = {"name": "server", "flavorRef": flavor, "imageRef": image or self.image, "networks": "none"}
        return self.call("POST", "/servers", {"server": server | fields, "os:scheduler_hints": hints or {}})


def _server(found):
    return Server(
        id=found["id"],
        status=found["status"],
        task=found["OS-EXT-STS:task_state"],
        host=found["OS-EXT-SRV-ATTR:host"],
        node=found["OS-EXT-SRV-ATTR:hypervisor_hostname"],
        image=found["image"]["id"],
        fault=found.get("fault", {}).get("message"),
    )
