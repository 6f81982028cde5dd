import pytest

from shardsched.router.load.host_names import match_hosts


@pytest.mark.parametrize(
    ("nodes", "measured", "expected"),
    [
        ([("c1", "c1")], ["C1.example.org"], {"c1": "C1.example.org"}),
        ([("c1.example.org", "")], ["c1"], {"c1.example.org": "c1"}),
        ([("c1", "c1.east")], ["c1.east", "c1.west"], {"c1": "c1.east"}),
        ([("c1", "c1")], ["c1.east", "c1.west"], {}),
        ([("c1.east", ""), ("c1.west", "")], ["c1"], {}),
        ([("c1.east", "")], ["c1.west"], {}),
    ],
)
def test_a_name_may_lack_its_domain_unless_it_could_then_mean_another_host(nodes, measured, expected):
    assert match_hosts(nodes, measured) == expected
