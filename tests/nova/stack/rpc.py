"""Calls the scheduler as a conductor does, with Nova's own client and objects."""

import uuid

import nova.conf
from nova import config, context, objects, rpc
from nova.scheduler import rpcapi
from nova.virt import hardware
from oslo_config import cfg

from shardsched.rpc.transport import open_transport
from stack.clients import TOKEN
from stack.deployment import describe
from stack.fleet import PROJECT, USER

objects.register_all()


def request_spec(*, vcpus=2, ram=2048, disk=20, flavor="small", extra_specs=None, image_properties=None, **fields):
    """Return a RequestSpec as nova-api builds one for a boot.

    `fields`, such as `availability_zone`, are then set on it.
    """
    sizes = {"vcpus": vcpus, "memory_mb": ram, "root_gb": disk, "ephemeral_gb": 0, "swap": 0}
    flavor = objects.Flavor(id=1, flavorid=flavor, name=flavor, extra_specs=extra_specs or {}, **sizes)
    image = {"id": str(uuid.UUID(int=1)), "name": "image", "disk_format": "raw", "properties": image_properties or {}}
    spec = objects.RequestSpec.from_components(
        _context(PROJECT),
        instance_uuid=str(uuid.uuid4()),
        image=image,
        flavor=flavor,
        numa_topology=hardware.numa_get_constraints(flavor, objects.ImageMeta.from_dict(image)),
        pci_requests=objects.InstancePCIRequests(requests=[]),
        filter_properties={},
        instance_group=None,
        availability_zone=None,
    )
    for name, value in ({"is_bfv": False, "requested_networks": objects.NetworkRequestList()} | fields).items():
        assert name in spec.fields, f"a RequestSpec has no {name}"
        setattr(spec, name, value)
    return spec


def primitive_of(spec):
    """Serialize a spec with the object versions of the release under test, which drops the fields that it lacks."""
    return spec.obj_to_primitive(version_manifest=describe().object_versions)


def server_group(policy, *, members=(), hosts=(), **rules):
    """Return a request's `instance_group`, as the conductor fills it in."""
    identity = {"uuid": str(uuid.uuid4()), "name": policy, "project_id": PROJECT, "user_id": USER}
    rules = {name: str(value) for name, value in rules.items()}
    return objects.InstanceGroup(
        policy=policy, policies=[policy], _rules=rules, members=list(members), hosts=list(hosts), **identity
    )


def _context(project):
    return context.RequestContext(USER, project, is_admin=False, roles=["member"], auth_token=TOKEN, overwrite=False)


def plain_transport(deployment):
    """Return a transport to the deployment's broker, with the library's default options.

    shardsched's own options cannot be used in a test's process, because Nova's client changes a default that they copy.
    """
    conf = cfg.ConfigOpts()
    conf([], default_config_files=[])
    return open_transport(conf, deployment.transport_url)


class SchedulerClient:
    """A thread-safe client and context manager.

    It sets Nova's global configuration, so only one may be open at a time.
    """

    def __init__(self, deployment):
        config.parse_args(["client"], default_config_files=[str(deployment.nova_conf)], configure_db=False)
        self.api = rpcapi.SchedulerAPI()

    def select(self, spec, instances=None):
        """Return, for each instance, its Selection and then its alternates. Raises Nova's NoValidHost."""
        return self.api.select_destinations(
            _context(spec.project_id),
            spec,
            [spec.instance_uuid] if instances is None else instances,
            return_objects=True,
            return_alternates=True,
        )

    def announce(self, hosts):
        """Cast each host's instance list, as its compute would.

        Until then, nova-scheduler queries it on every request.
        """
        for host in hosts:
            instances = objects.InstanceList(objects=[objects.Instance(uuid=each.uuid) for each in host.instances])
            # nova-scheduler ignores a host's first list unless it has at least two instances.
            for _ in range(1 if len(instances) > 1 else 2):
                self.api.update_instance_info(_context(PROJECT), host.name, instances)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        rpc.cleanup()
        nova.conf.CONF.reset()
