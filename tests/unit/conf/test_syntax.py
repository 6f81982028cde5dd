"""Tests configuration files as people and their editors really write them."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

CLEAN = """\
[DEFAULT]
transport_url = rabbit://me:pw@127.0.0.1/?a=b
[router]
timeout = 7
routes = ssd
[route:ssd]
flavor = ssd.*, größe.*
hints = a=1, b=2
shard = ssd
"""

SAME = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "latin-1 in a comment": b"# gr\xf6\xdfe\n" + CLEAN.encode(),
    "inline comments": CLEAN.replace("\n", "  # a note\n"),
    "semicolon comments": CLEAN.replace("\n", " ; a note\n"),
    "padding": CLEAN.replace(" = ", "\t =  ").replace("\n", " \n\n").replace("[route:ssd]", "[ route: ssd ]"),
    "all indented": "".join(f"    {line}\n" for line in CLEAN.splitlines()),
    "options indented": "".join(line if line[0] == "[" else f"\t{line}" for line in CLEAN.splitlines(True)),
    "one option indented": CLEAN.replace("routes", "  routes").replace("shard =", " shard ="),
    "upper-case sections": CLEAN.replace("[router]", "[ROUTER]").replace("route:ssd", "Route:SSD"),
    "colons": CLEAN.replace(" = ", ": "),
    "quotes": CLEAN.replace("= 7", '= "7" # seconds'),
    "continued with commas": CLEAN.replace(", ", ",\n    # a note\n    "),
    "an item a line": CLEAN.replace("= ssd.*, ", "=\n  ssd.*\n  ").replace("= a=1, ", "=\n  a=1,\n  "),
    "trailing comma": CLEAN.replace("b=2", "b=2,"),
    "section in two parts": CLEAN.replace("timeout = 7\n", "") + "[router]\ntimeout = 7",
}


@pytest.mark.parametrize("variant", SAME)
def test_other_spellings_give_the_same_settings(load, variant):
    clean, other = load(CLEAN), load(SAME[variant])
    assert clean.settings.router.routes[0].match == {"flavor": ("ssd.*", "größe.*"), "hints": ("a=1", "b=2")}
    assert (other.settings, other.warnings) == (clean.settings, ())


ROUTE = "[router]\nroutes = a\n[route:a]\nshard = a\n"


@pytest.mark.parametrize(
    ("content", "line", "says"),
    [
        (b"[router]\ntopic = gr\xf6\n", 2, "save the file as UTF-8"),
        (b"\xff\xfe[", None, "not a text file"),
        ("[router]\ntopic = a\x1b[2J", 2, "control character"),
        ("timeout = 1", 1, "before any section"),
        ("[router\ntimeout = 1", 1, "such as [router]"),
        ("[router]\ntimeout 1", 2, "expected `option = value`"),
        ("[router]\ntimeout = 1\n  2", 2, "keep it on one line"),
        ("[ruoter]\ntimeout = 1", 1, "did you mean 'router'?"),
        ("[default]\ndebug = true", 1, "did you mean 'DEFAULT'?"),
        ("[shard ssd]", 1, "did you mean 'shard:ssd'?"),
        ("[shards:ssd]", 1, "did you mean 'shard:ssd'?"),
        ("[shard]", 1, "did you mean 'shard:NAME'?"),
        ("[shard:GPU]", 1, "did you mean 'gpu'?"),
        ("[keystone_authtoken]", 1, "the sections are DEFAULT, database"),
        ("[oslo_messaging_rabit]", 1, "did you mean 'oslo_messaging_rabbit'?"),
        ("[router]\ntimeuot = 1", 2, "did you mean 'timeout'?"),
        ("[router]\nTIMEOUT = 1", 2, "did you mean 'timeout'?"),
        ("[DEFAULT]\nconnection = sqlite://", 2, "move it to [database]"),
        ("[filter_scheduler]\nmax_attempts = 1", 2, "move it to [scheduler]"),
        ("[shard:a]\ntimeout = 1", 2, "move it to [router]"),
        ("[router]\ntimeout = 1\n\n[ROUTER]\ntimeout = 2", 5, "already set on line 2"),
        ("[router]\nmax_calls_per_shard =", 2, "remove it to get the default, 128"),
        ("[router]\nmax_calls_per_shard = many", 2, "expected a whole number of at least 1, got 'many'"),
        ("[router]\ntimeout = 0", 2, "from 0.001"),
        ("[router]\ntimeout = nan", 2, "a finite number"),
        ("[router]\ntopic = my topic", 2, "letters, digits"),
        ("[router]\ntopic = $hots", 2, "$hots is read as the name of an option"),
        ("[router]\ntopic = $topic", 2, "in a circle"),
        ("[shard:a]\nram_weight_multiplier = -inf", 2, "a finite number"),
        ("[shard:a]\nram_weight_multiplier = 1e308", 2, "too large"),
        ("[shard:a]\nram_weight_multiplier = 1,5", 2, "got '1,5'"),
        ("[shard:a]\nsoft_affinity_weight_multiplier = -1", 2, "at least 0"),
        ("[DEFAULT]\ndebug = maybe", 2, "true or false"),
        ("[DEFAULT]\ndebgu = true", 2, "did you mean 'debug'?"),
        ("[oslo_messaging_rabbit]\nheartbeat_rate = x", 2, "a whole number"),
        ("[oslo_messaging_rabbit]\nkombu_failover_strategy = x", 2, "one of round-robin, shuffle"),
        ("[oslo_messaging_rabbit]\nrabbit_quorum_queues = true", 2, "did you mean 'rabbit_quorum_queue'?"),
        ("[DEFAULT]\ntransport_url = amqp://127.0.0.1/", 2, "write rabbit://"),
        ("[database]\nconnection = postgres://127.0.0.1/a", 2, "did you mean 'postgresql'?"),
        ("[database]\nconnection = sqlite://a.db", 2, "sqlite:///RELATIVE"),
        (ROUTE + "flavor = a;b", 5, "commas, not semicolons"),
        (ROUTE + 'flavor = "a", "b"', 5, "without quotes"),
        (ROUTE + "hints = a=1\n  zone=2", 6, "end the line above with a comma"),
    ],
)
def test_an_error_is_reported_once_with_its_line_and_a_fix(problems, content, line, says):
    (problem,) = problems(content)
    assert (problem.file, problem.line, problem.is_error) == ("s.conf", line, True)
    assert says in problem.message


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ("[router]\ntimeout = 1\ntimeout = 1", "already set on line 2"),
        ("[database]\nmysql_sql_mode = ANSI", "has no effect"),
        ("[database]\nconnection =", "counts as unset"),
        ("[DEFAULT]\nrpc_thread_pool_size = 9", "write executor_thread_pool_size"),
    ],
)
def test_a_harmless_error_is_only_a_warning(load, content, says):
    (warning,) = load(content).warnings
    assert says in warning.message
    assert not warning.is_error


@pytest.mark.parametrize(
    "content",
    [
        "[DEFAULT]\ntransport_url = rabbit://me:pa$hunter2@127.0.0.1/",
        "[DEFAULT]\ntransport_url = rabbit://me:hunter2/x@127.0.0.1/",
        "[DEFAULT]\ntransport_url = rabbit://me:hunter2,x@127.0.0.1/",
        "[DEFAULT]\ntransport_url = rabbit://me:hunter2",
        "[DEFAULT]\ntransport_url = me:hunter2@127.0.0.1",
        "[DEFAULT]\ntransport_url rabbit://me:hunter2@127.0.0.1/?a=b",
        "[DEFAULT]\ntransport_url = rabbit://me:\nhunter2@127.0.0.1/?a=b",
        "[DEFAULT]\ntransport_url = rabbit://me:hunter2@127.0.0.1/\nhost = $transport_url",
        "[DEFAULT]\ntransport_ur = rabbit://me:hunter2@127.0.0.1/",
        "[DEFAULT]\ndebug = rabbit://me:hunter2@127.0.0.1/",
        "[DEFAULT]\ndebug = rabbit://me:pa$hunter2@127.0.0.1/",
        "[router]\nroutes = rabbit://me:x,hunter2@127.0.0.1/",
        "[database] connection = mysql://me:hunter2@127.0.0.1/a",
        "[database]\nconnection = mysql://me:x@hunter2@127.0.0.1/a",
        "[database]\nconnection = mysql://me:hunter2@127.0.0.1/a\nconnection = mysql://me:hunter2@127.0.0.1/b",
        "connection = mysql://me:hunter2@127.0.0.1/a",
        ROUTE + "fallback = mysql://me:hunter2@127.0.0.1/a",
        ROUTE + "hints = mysql://me:hunter2@127.0.0.1/a",
    ],
)
def test_no_message_shows_a_password(problems, content):
    found = problems(content)
    assert found
    assert "hunter2" not in repr(found)


def test_a_file_of_another_kind_does_not_flood_the_terminal(problems):
    found = problems("just some words\n" * 5000)
    assert len(found) < 25
    assert "is this a configuration file?" in found[-1].message


_PIECES = st.sampled_from(
    [
        *("\n[DEFAULT]\n", "\n[database]\n", "\n[shard:a]\n", f"\n{ROUTE}", "\n[route:", "\n[oslo_messaging_rabbit]\n"),
        *("\ntransport_url=", "\nconnection=", "\nweight_classes=", "\nhints=", "\nrandom_seed=", "\nhost=", "\nssl="),
        *("rabbit://", "mysql://", "${", "$host", "9" * 5000, *"\n\r\t\0\x1b $#;:=,.@[]}\"'\\a1²"),
    ]
)


@settings(max_examples=200, suppress_health_check=list(HealthCheck))
@given(pieces=st.lists(_PIECES, max_size=25))
def test_any_text_gives_only_short_printable_lines(problems, pieces):
    for problem in problems("".join(pieces)):
        assert str(problem).isprintable()
        assert len(str(problem)) < 2000
