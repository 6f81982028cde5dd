"""Tests the table of `nova check`, which groups the servers that share a cause."""

from shardsched.cli.main import main
from stack.fleet import Host, Instance, uuid_of
from stack.rpc import primitive_of, request_spec
from stack.stored_servers import delete_stored, store_specs


def test_the_table_groups_servers_by_cause_and_json_lists_them_all(quick_mirror_of, capsys, request):
    specs = {f"big-{number}": request_spec(vcpus=4) for number in range(8)}
    specs |= {"bigger": request_spec(vcpus=5), "small": request_spec(vcpus=1)}
    specs |= {f"odd-{number}": request_spec(extra_specs={"shardsched:odd": "1"}) for number in range(2)}
    room = {"VCPU": 16, "MEMORY_MB": 65536, "DISK_GB": 2000}
    hosts = [
        Host("a", resources=room, instances=[Instance(uuid_of(name), {"VCPU": 1}) for name in specs]),
        Host("b", resources=room, instances=[Instance(uuid_of("no spec"), {"VCPU": 14})]),
    ]
    mirror = quick_mirror_of(hosts, filled=False)
    for name, spec in specs.items():
        spec.instance_uuid = uuid = uuid_of(name)
        mirror.sql("cell1", "UPDATE instances SET display_name = :name WHERE uuid = :uuid", name=name, uuid=uuid)
    request.addfinalizer(lambda: delete_stored(mirror.fleet))
    store_specs(mirror.fleet, map(primitive_of, specs.values()))

    def check(*options):
        capsys.readouterr()
        assert main([*(f"--config-file={file}" for file in mirror.files), "nova", "check", *options]) == 1
        return capsys.readouterr().out

    _, largest, unsupported, without_spec, summary = (part.splitlines() for part in check().split("\n\n"))
    assert largest[0].startswith("Cannot be evacuated, 9 servers in the shard default: ")
    assert ["4 VCPU" in largest[2], "bigger" in largest[3], "5 VCPU" in largest[3]] == [True] * 3
    assert largest[7:] == ["  and 4 more, which --format json lists"]
    assert ["shardsched:odd" in line for line in unsupported] == [True, False, False, False]
    assert without_spec[0].endswith("1 server in the shard default: Nova has no stored RequestSpec for the server")
    assert summary == ["Replayed 13 servers: 3 unsupported, 9 cannot be evacuated, 0 routed to another shard."]
    assert len(check("--format=json").splitlines()) == 12
