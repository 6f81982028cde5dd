import codecs
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from shardsched.api.validation.inventory import parse_inventory
from shardsched.cli.files.formats.input_file import InputFile
from shardsched.cli.files.inventory import writer
from shardsched.cli.files.inventory.csv_writer import to_csv
from shardsched.cli.files.inventory.reader import parse_inventory_file, read_inventory
from shardsched.db.inventory import lint
from shardsched.model import limits
from shardsched.model.errors import InvalidInput
from shardsched.model.hosts.inventory import Aggregate, Host, Inventory
from shardsched.model.resources import Resource

CSV = """\
name,VCPU,MEMORY_MB,shard,traits,label:rack
a,64,1048576,ssd,T1 T2,r1
b,32,4096,,,
"""
HOSTS = (
    Host("a", {"VCPU": Resource(64), "MEMORY_MB": Resource(1048576)}, ("T1", "T2"), {"rack": "r1"}),
    Host("b", {"VCPU": Resource(32), "MEMORY_MB": Resource(4096)}),
)
YAML = """\
hosts:
  - name: a
    resources:
      VCPU: 64
      MEMORY_MB: {total: 1048576}
    traits: [T1, T2]
    labels: {rack: r1}
  - {name: b, resources: {VCPU: 32, MEMORY_MB: 4096}}
"""
JSON = json.dumps(yaml.safe_load(YAML), indent=1)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, name="fleet"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_inventory(name)

    return read


@pytest.mark.parametrize("text", [CSV, YAML, JSON], ids=["csv", "yaml", "json"])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n\n" + text.replace("\n", "  \n\n"),
        lambda text: "# The fleet\n" + text.rstrip(),
    ],
)
def test_each_format_is_detected_from_its_content_in_any_encoding(read, text, save):
    assert read(save(text)).inventory == Inventory(HOSTS)


@pytest.mark.parametrize(
    "text",
    [
        CSV.replace(",", ";"),
        CSV.replace(",", "\t"),
        "sep=;\n" + CSV.replace(",", ";"),
        CSV.replace(",", " , "),
        CSV.replace("\n", ",,\n"),
        "," + CSV.replace("\n", "\n,"),
        "Fleet by name, May 2026\nExported: today\n,,,\n" + CSV,
        CSV.replace("\nb", "\n,,,,,\n# gone,1,1\nb"),
        CSV.replace("name,VCPU,MEMORY_MB,shard,traits,label:rack", "Name,vcpu,Memory MB,SHARD,Traits,LABEL:RACK"),
        CSV.replace("T1 T2", ' "T1, T2" '),
        CSV.replace("1048576", '"1,048,576"').replace("4096", "4 096").replace("64", "64.0"),
        CSV.replace(",", ";").replace("1048576", "1.048.576,00"),
        CSV.replace(",,,", ""),
        CSV.replace("\nb", "\n\ufeff" + CSV.splitlines()[0] + "\nb"),
    ],
)
def test_untidy_csv_reads_as_the_clean_file(read, text):
    clean, untidy = read(CSV), read(text)
    assert untidy.inventory == Inventory(HOSTS)
    assert (untidy.memberships, untidy.warnings) == (clean.memberships, ())


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("f.csv", 'name,VCPU\na,1\n\nb,"1,024"\n', 4, "'1,024' is ambiguous"),
        ("f.csv", "Title\nname;VCPU\na;1.024\n", 3, "'1.024' is ambiguous"),
        ("f.csv", "name,VCPU\na,2.62E+05\n", 2, "rounded by a spreadsheet"),
        ("f.csv", "name,VCPU\na,1.5\n", 2, "column 'VCPU': expected a whole number"),
        ("f.csv", "name,VCPU\na,4 GB\n", 2, "no unit"),
        ("f.csv", "name,VCPU\na,1,024\n", 2, "3 cells, but the header has 2"),
        ("f.csv", "name,VCPU,vcpu\n", 1, "the same column"),
        ("f.csv", "name,VCPU,shards\n", 1, "did you mean 'shard'"),
        ("f.csv", "name,VCPU,lable:rack\n", 1, "did you mean 'label:rack'"),
        ("f.csv", "name,VCPU,rack\na,1,r1\n", 2, "label:KEY"),
        ("f.csv", "name,,VCPU\na,x,1\n", 2, "no heading"),
        ("f.csv", "hostname,VCPU\na,1\n", 1, "rename 'hostname'"),
        ("f.csv", "a,1\nname,VCPU\nb,1\n", 1, "looks like a host"),
        ("f.csv", "name,VCPU\na,1\nTotal,1\n", 3, "row of totals"),
        ("f.csv", "name,VCPU\n#a,1\n#N/A,1\n", 3, "'#N/A' is a spreadsheet's error"),
        ("f.csv", 'name,VCPU,label:x\na,1,"two\nlines"\na,2\n', 4, "'a' is listed twice"),
        ("f.csv", 'name,VCPU,label:x\na,1,"open\nb,1,\n', 2, "never closed"),
        ("f.csv", "name,VCPU,aggregates\na,1,rack 1\n", 2, "'rack;1' for several"),
        ("f.csv", "name,VCPU,shard\na,1,SSD\n", 2, "not a shard name"),
        ("f.csv", "name,VCPU\n,1\n", 2, "no name"),
        ("f.csv", "name,VCPU\nZürich,1\n".encode("cp1252"), 2, "save the file as UTF-8"),
        ("f.yaml", YAML.replace("labels", "lables"), 7, "did you mean 'labels'"),
        ("f.yaml", YAML.replace("VCPU: 64", "VCPU: lots"), 4, "expected a whole number"),
        ("f.yaml", YAML.replace("VCPU: 64", "VCPU: '64'"), 4, "remove the quotes"),
        ("f.yaml", YAML.replace("MEMORY_MB: {", "VCPU: {"), 5, "'VCPU' is given twice"),
        ("f.yaml", YAML.replace("name: b", "name: a"), 8, "listed twice"),
        ("f.yaml", YAML + "---\nhosts: []\n", 10, "found a second document"),
        ("f.yaml", "hosts:\n\t- a\n", 2, "spaces, not tabs"),
        ("f.yaml", "hosts:\n- \x1b\n", 2, "does not allow the character"),
        ("f.yaml", "hosts: !!python/object/apply:os.getpid []\n", 1, "tag"),
        ("f.yaml", "hosts: &self [*self]\n", 1, "must come after the value marked &self"),
        ("f", "host:\n- name: a\n", 1, "did you mean 'hosts'"),
        ("f", "```yaml\n" + YAML + "```\n", 1, "Markdown fence"),
        ("f.json", '{"hosts": [\n{"name": "a", "resources": {"VCPU": 1}},\n{"name": 7,\n"resources": {}}]}', 3, "text"),
        ("f.json", '{"hosts": [],\n"hosts": []}', 2, "given twice (first on line 1)"),
        ("f.json", '{"hosts": [],\n}', 2, "remove the comma"),
        ("f.json", '{\n"hosts": ' + "9" * 5000 + "}", 2, "too long"),
        pytest.param("f.json", '{"hosts":\n' + "[" * 100_000, 2, "32 levels", id="deep-json"),
        pytest.param("f.yaml", "hosts:\n " + "[" * 100_000, 2, "32 levels", id="deep-yaml"),
        ("f.json", "[" * 33 + "]" * 33, 1, "32 levels"),
        ("f.yaml", "a: &a " + "[" * 20 + "]" * 20 + "\nb: " + "[" * 20 + "*a" + "]" * 20, 2, "32 levels"),
    ],
)
def test_an_error_names_its_file_line_and_cause(read, name, content, line, cause):
    with pytest.raises(InvalidInput) as fault:
        read(content, name)
    assert str(fault.value).startswith(f"{name}, line {line}: ")
    assert cause in str(fault.value)


def test_yaml_names_stay_as_written_and_templates_merge(read):
    text = "hosts:\n- &first {name: no, resources: {VCPU: 8}, labels: {os: 1.10}}\n- {<<: *first, name: 007}\n"
    assert read(text).inventory.hosts == tuple(
        Host(name, {"VCPU": Resource(8)}, labels={"os": "1.10"}) for name in ("no", "007")
    )


def test_an_alias_bomb_is_refused(read):
    levels = [f"l{level}: &l{level} [{', '.join([f'*l{level - 1}'] * 9)}]" for level in range(1, 12)]
    with pytest.raises(InvalidInput, match="aliases expand"):
        read("\n".join(["l0: &l0 x", *levels]), "bomb.yaml")


@pytest.mark.parametrize(
    "padding", [f"# {'x' * 200_000}", f"text: {'x' * 200_000}", f"list: [{'x,' * 50_000}]"], ids=lambda text: text[:4]
)
def test_padding_does_not_let_an_alias_bomb_through(read, padding):
    levels = [f"      l{level}: &l{level} [{', '.join([f'*l{level - 1}'] * 9)}]" for level in range(1, 8)]
    with pytest.raises(InvalidInput, match="aliases expand"):
        read("\n".join([padding, "hosts:", "  - attributes:", "      l0: &l0 x", *levels]), "bomb.yaml")


@pytest.mark.parametrize(
    ("text", "name", "error"),
    [
        ('{"hosts": [\n{},\n{},\n{},\n{oops', "fleet.json", "line 4: this entry is over the limit of 2 hosts"),
        ("hosts:\n- {}\n- {}\n- {}\n- {oops", "fleet.yaml", "line 4: this entry is over the limit of 2 hosts"),
        ('{"images": [1, 2, 3, 4, 5, oops', "fleet.json", "line 1: this entry is over the limit of 4 entries"),
        ("images: [[1, 2, 3, 4, 5, {oops", "fleet.yaml", "line 1: this entry is over the limit of 4 entries"),
        ("- a\n- b\n- {oops", "fleet.yaml", "line 1: expected a map with the fields hosts.*, got a list"),
    ],
)
def test_a_list_is_refused_without_parsing_the_rest_of_the_file(read, monkeypatch, text, name, error):
    monkeypatch.setattr(limits, "HOSTS", 2)
    monkeypatch.setattr(limits, "LIST_ENTRIES", 4)
    with pytest.raises(InvalidInput, match=error):
        read(text, name)


def test_a_file_over_the_size_limit_is_refused_without_being_read(tmp_path):
    with (tmp_path / "big.csv").open("wb") as sparse:
        sparse.truncate(limits.FILE_BYTES + 1)
    with pytest.raises(InvalidInput, match="256 MB"):
        read_inventory(str(tmp_path / "big.csv"))


@pytest.mark.parametrize("text", [CSV, YAML, JSON], ids=["csv", "yaml", "json"])
def test_too_many_hosts_are_refused(read, monkeypatch, text):
    monkeypatch.setattr(limits, "HOSTS", 1)
    with pytest.raises(InvalidInput, match="limit of 1 hosts"):
        read(text)


def test_a_column_that_may_be_misread_gets_a_warning(read):
    file = read("name,VCPUS,rack,CUSTOM_X\na,1,7,1\n")
    [label], [near] = file.warnings, lint.check_hosts(file.inventory.hosts)
    assert "did you mean 'VCPU'" in near
    assert "'label:rack'" in label


AWKWARD = ["no", "007", "1e+16", "null", "~", "<<", "=1+1", "'=x", "-a", "#a", "@a", "a b", " a", "a;b", 'a,"b', "é😀"]
names = st.sampled_from(AWKWARD) | st.text(st.characters(exclude_categories=["Cc", "Cs", "Z"]), min_size=1, max_size=4)
texts = names | st.text(st.characters(exclude_categories=["Cs"]), max_size=4)
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)
resources = st.builds(
    Resource,
    st.integers(2, 10**6),
    st.integers(0, 2),
    st.sampled_from([1.0, 1.125, 16.0]),
    max_unit=st.none() | st.just(2),
)
hosts = st.builds(
    Host,
    names,
    st.dictionaries(st.sampled_from(["VCPU", "nvidia.com/gpu", "CUSTOM_A"]), resources, min_size=1),
    st.lists(names, max_size=2, unique=True).map(tuple),
    st.dictionaries(names, texts, max_size=1),
    st.dictionaries(texts, anything, max_size=1),
    st.booleans(),
)


@settings(max_examples=150)
@given(hosts, names, st.dictionaries(names, texts, max_size=2))
def test_a_dump_loads_back_unchanged_or_is_refused_as_csv(host, aggregate, metadata):
    fleet = Inventory((host,), (Aggregate(aggregate, (host.name,), metadata),))
    assert parse_inventory_file(InputFile("f.yaml", writer.to_yaml(fleet))).inventory == fleet
    assert parse_inventory(writer.to_builtins(fleet)) == fleet
    try:
        text, warnings = to_csv(fleet)
    except InvalidInput as refusal:
        text, warnings = None, [str(refusal)]
    assert all(warning.startswith("CSV cannot hold") for warning in warnings)
    if text:
        assert parse_inventory_file(InputFile("f.csv", text)).inventory.hosts == fleet.hosts
        assert bool(warnings) == bool(metadata)


def test_csv_cells_never_become_formulas():
    host = Host("=cmd()", {"VCPU": Resource(1)}, ("+A", "@B"), {"note": "-2+3"})
    text, _ = to_csv(Inventory((host,)))
    assert text.splitlines()[1] == "'=cmd(),default,1,,,'+A;'@B,'-2+3"
    with pytest.raises(InvalidInput, match="CSV cannot hold"):
        to_csv(Inventory((Host("a;=cmd()", host.resources),)))
