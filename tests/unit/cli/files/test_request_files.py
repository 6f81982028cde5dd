import json

import pytest

from shardsched.cli.files.requests import read_requests
from shardsched.model.errors import InvalidInput

A, B = (json.dumps({"id": name, "instances": [name], "resources": {"VCPU": 1}}) for name in "ab")
BLOCK = "id: {0}\ninstances: [{0}]\nresources:\n  VCPU: 1\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, name="requests"):
        (tmp_path / name).write_text(text)
        return read_requests(name)

    return read


@pytest.mark.parametrize(
    "text",
    [
        f"{A}\n{B}\n",
        f"\ufeff# two\r\n{A}\r\n\r\n  {B}",
        f"[{A},\n{B}]",
        f"{json.dumps(json.loads(A), indent=2)}\n{json.dumps(json.loads(B), indent=2)}",
        f"- {A}\n- {B}\n",
        f"{A}\n---\n{B}\n",
        f"---\n{BLOCK.format('a')}---\n---\n{BLOCK.format('b')}",
        "[{id: a, instances: [a], resources: {VCPU: 1}}, {id: b, instances: [b], resources: {VCPU: 1}}]",
    ],
)
def test_every_form_gives_the_same_requests_in_order(read, text):
    assert [(each.id, each.instances, each.resources) for each in read(text)] == [
        ("a", ("a",), {"VCPU": 1}),
        ("b", ("b",), {"VCPU": 1}),
    ]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (f"{A}\n\n{B.replace('resources', 'resorces')}", 3, "did you mean 'resources'"),
        (f"[{A},\n{B.replace('1', '-1')}]", 2, "resources.VCPU"),
        (f"{A}\n{B[:-1]}\n{A}", 3, "starts on line 2"),
        (f"{A}\n{B[:-1]}", 2, "ends too soon"),
        (f'{A}\n{B[:-1]}, "id": "c"}}', 2, "'id' is given twice"),
        (f"{A}\n7", 2, "expected a map"),
        # The rest of the file is not parsed, so a huge file is rejected at once.
        pytest.param("{}\n" * 2000 + "{oops", 1, "'instances' is missing", id="lines"),
        pytest.param("[" + "{},\n" * 2000 + "{oops", 1, "'instances' is missing", id="json list"),
        pytest.param("[" + "a,\n" * 2000 + "{oops", 1, "expected a map", id="yaml flow list"),
        ("- a\n- b\n- {oops", 1, "expected a map"),
        (f"- {A}\n-\n- {B}\n", 2, "got nothing"),
        (f"[{A},\n{B},\n]\n{A}", 3, "remove the comma"),
        (f"[{A}\n{B}]", 2, "expecting ',' delimiter"),
        (f"---\n---\n{BLOCK.format('a')}---\n{BLOCK.format('b').replace('1', '1.5')}", 11, "whole number"),
    ],
)
def test_an_error_names_its_line_and_cause(read, text, line, cause):
    with pytest.raises(InvalidInput) as fault:
        read(text)
    assert str(fault.value).startswith(f"requests, line {line}: ")
    assert cause in str(fault.value)


def test_an_empty_file_is_an_error_but_an_empty_list_is_not(read):
    assert read("[]") == []
    with pytest.raises(InvalidInput, match="holds no requests"):
        read("# later\n")
