"""A whole cloud without a scheduler: nova-api, a super-conductor, and two cells of fake computes."""

import dataclasses
import json
from pathlib import Path

import sqlalchemy

from harness.servers import free_port
from stack.clients import Compute
from stack.deployment import Deployment, describe, launcher, write_conf
from stack.fleet import ADMIN_TOKEN, MEMBER_TOKEN, Host, uuid_of
from stack.releases import OF_COMPUTES, UNDER_TEST, python_of
from stack.schedulers import consumers
from stack.stubs import Stubs

# These are the traits that libvirt's driver reports on a host with swtpm, each with the first release that does so.
_FIRST_RELEASE_WITH = {"TPM_2_0": 29, "TPM_TIS": 30, "TPM_SECRET_SECURITY_USER": 33}
_TPM_TRAITS = tuple(f"COMPUTE_SECURITY_{name}" for name, first in _FIRST_RELEASE_WITH.items() if first <= OF_COMPUTES)

# A move stays in its cell, so cell1 has enough hosts for two shards of two.
HOSTS = (
    Host("ssd1", traits=("STORAGE_DISK_SSD",), children={"card0": {"FPGA": 1}, "card1": {"FPGA": 1}}),
    Host("ssd2", traits=("STORAGE_DISK_SSD",), children={"card0": {"FPGA": 1}, "card1": {"FPGA": 1}}),
    Host("hdd1"),
    Host("hdd2", traits=_TPM_TRAITS),
    Host("gpu1", "cell2", children={"card0": {"VGPU": 4}}),
    Host("rack1", "cell2", nodes=("rack1-a", "rack1-b", "rack1-c")),
)


class Cloud(Deployment):
    """A running cloud. `compute` is its API client. Each cell has its own conductor and virtual host."""

    def __init__(self, *arguments, hosts=HOSTS, **options):
        super().__init__(*arguments, **options)
        self.hosts = {host.name: host for host in hosts}
        self._stubs = Stubs()
        self.cleanup.callback(self._stubs.close)
        self._api_port = free_port()
        self.compute = Compute(f"http://127.0.0.1:{self._api_port}/v2.1", self.new_image())

    def new_image(self, **fields):
        """Register an image with these fields and properties, and return its id."""
        return self._stubs.add_image(**fields)["id"]

    def start_compute(self, name):
        """Restart a compute that `kill(name)` ended. Its fake hypervisor has lost its guests."""
        self._spawn_compute(self.hosts[name])
        self._await_compute(self.hosts[name])

    def hold_migrations(self, *servers):
        """Keep each migration of these servers running until it is aborted, or until `release_migrations`."""
        for server in servers:
            (self.folder / f"hold.{server.id}").touch()

    def release_migrations(self, *servers):
        for server in servers:
            (self.folder / f"hold.{server.id}").unlink(missing_ok=True)

    def fail_migrations(self, server, *destinations):
        """Make the hypervisor roll back each live migration of the server to these hosts."""
        for destination in destinations:
            (self.folder / f"fail.{server.id}.{destination}").touch()

    def set_hypervisor(self, host, hypervisor_type="fake", version=1000):
        values = {"hypervisor_type": hypervisor_type, "hypervisor_version": version}
        (self.folder / f"hypervisor.{host}").write_text(json.dumps(values))
        # The compute would report the change only on its next periodic task.
        update = "UPDATE compute_nodes SET hypervisor_type = :hypervisor_type, hypervisor_version = :hypervisor_version"
        with self.connect(self.hosts[host].cell) as cell:
            cell.execute(sqlalchemy.text(f"{update} WHERE host = :host"), values | {"host": host})

    def write_clouds_file(self):
        """Write a clouds.yaml whose clouds, `admin` and `member`, lead only to this cloud's API. Return its path."""
        clouds = {
            name: {"auth_type": "admin_token", "auth": {"endpoint": self.compute.url, "token": token}}
            for name, token in {"admin": ADMIN_TOKEN, "member": MEMBER_TOKEN}.items()
        }
        (self.folder / "clouds.yaml").write_text(json.dumps({"clouds": clouds}))
        return self.folder / "clouds.yaml"

    def _shared_settings(self):
        settings = super()._shared_settings()
        return settings | {
            "glance": {"endpoint_override": self._stubs.url},
            "neutron": self._service_at(self._stubs.url),
            "upgrade_levels": {"compute": describe(OF_COMPUTES).compute_rpc_version},
            "vnc": {"enabled": False},
            "wsgi": {"api_paste_config": self.folder / "api-paste.ini"},
            "quota": {"driver": "nova.quota.NoopQuotaDriver"},
            # A compute's casts cannot reach the scheduler from another virtual host.
            "filter_scheduler": {"track_instance_changes": False},
        }

    def _start(self):
        super()._start()
        self._spawn_api()
        self._spawn_conductor("super-conductor", self.nova_conf)
        for cell, url in self.cell_transport_urls.items():
            own = {"DEFAULT": {"transport_url": url}, "database": {"connection": self.databases[cell]}}
            self._spawn_conductor(cell, self.nova_conf, write_conf(self.folder / f"{cell}.conf", own))
        # A compute that finds no conductor waits ten seconds before it asks again.
        for name, url in {"super-conductor": self.transport_url, **self.cell_transport_urls}.items():
            self.processes[name].wait_until(lambda url=url: consumers(url, "conductor"))
        for host in self.hosts.values():
            self._spawn_compute(host)
        for host in self.hosts.values():
            self._await_compute(host)
        self.manage("cell_v2", "discover_hosts")
        self.processes["nova-api"].wait_until(self.compute.is_up)

    def _spawn_api(self):
        # Nova has no mode without Keystone. Without the token middleware, it trusts the client's identity headers.
        pipelines = (Path(python_of(UNDER_TEST)).parent.parent / "etc/nova/api-paste.ini").read_text()
        (self.folder / "api-paste.ini").write_text(pipelines.replace(" osprofiler authtoken ", " "))
        command = self._gunicorn(self._api_port, "--threads=16", "stack.api_wsgi:application()")
        # An older Nova would otherwise patch gunicorn's threads with eventlet after they have started.
        self.spawn("nova-api", command, OS_NOVA_CONFIG_DIR=str(self.folder), OS_NOVA_DISABLE_EVENTLET_PATCHING="true")

    def _spawn_conductor(self, name, *files):
        self.spawn(name, launcher("nova-conductor", *(f"--config-file={file}" for file in files)))

    def _spawn_compute(self, host):
        state = self.folder / host.name
        state.mkdir(exist_ok=True)
        (state / "host.json").write_text(json.dumps(dataclasses.asdict(host)))
        (state / "compute_id").write_text(uuid_of(host.nodes[0]))
        own = {
            "host": host.name,
            "state_path": state,
            "transport_url": self.cell_transport_urls[host.cell],
            "compute_driver": "stack.Driver",
            "sync_power_state_interval": -1,
            "reserved_host_memory_mb": 0,
            "initial_cpu_allocation_ratio": 1.0,
        }
        settings = {"DEFAULT": own, "oslo_concurrency": {"lock_path": state}}
        conf = write_conf(state / "nova.conf", self._shared_settings(), settings)
        self.spawn(host.name, launcher("nova-compute", "--config-file", conf, release=OF_COMPUTES))

    def _await_compute(self, host):
        # A compute listens only after it has reported its nodes to Placement.
        url = self.cell_transport_urls[host.cell]
        self.processes[host.name].wait_until(lambda: consumers(url, f"compute.{host.name}"))
