import pytest

from shardsched.conf.settings import Route


def test_routes_come_in_the_listed_order(load):
    loaded = load("""
        [router]
        routes = GPU, rest
        [route:rest]
        shard = cell1, cell2
        [route:GPU]
        resources = VGPU
        extra_specs = hw:gpu=*
        shard = gpu
        fallback = default
    """)
    assert loaded.settings.router.routes == (
        Route("gpu", {"resources": ("VGPU",), "extra_specs": ("hw:gpu=*",)}, ("gpu",), ("default",)),
        Route("rest", {}, ("cell1", "cell2")),
    )
    assert loaded.warnings == ()


@pytest.mark.parametrize(
    ("routes", "body", "line", "is_error", "says"),
    [
        ("fast, fats", "zone = a\nshard = a", 2, True, "no [route:fats]; did you mean 'fast'?"),
        ("fast, fast", "zone = a\nshard = a", 2, True, "twice"),
        ("fast", "zone = a", 3, True, "add shard = NAME"),
        ("fast", "shard =", 4, True, "add shard = NAME"),
        ("fast", "shard = SSD", 4, True, "did you mean 'ssd'?"),
        ("fast", "shard = a\nfallback = b c", 5, True, "not a shard name"),
        ("fast", "shard = a\nfallback = a", 5, True, "keep one"),
        ("fast", "shard = a\nflavour = a", 5, True, "did you mean 'flavor'?"),
        ("fast", "shard = a\nflavor =", 5, True, "would match nothing"),
        ("fast", "shard = a\nextra_specs = ssd", 5, True, "[route:fast] extra_specs: "),
        ("", "shard = a", 3, False, "add its name to [router] routes"),
        ("fast, b", "shard = a\n[route:b]\nzone = a\nshard = b", 3, False, "list it last"),
    ],
)
def test_an_invalid_route_is_reported(problems, routes, body, line, is_error, says):
    (problem,) = problems(f"[router]\nroutes = {routes}\n[route:fast]\n{body}")
    assert (problem.line, problem.is_error) == (line, is_error)
    assert says in problem.message


def test_an_installed_matcher_is_a_key_and_checks_its_own_values(install, load, problems):
    install(
        "[shardsched.matchers]\nsize = extra:Size\nlost = extra:Lost",
        """
        class Size:
            def __init__(self, values):
                self.share = 1 / int(values[0])
        """,
    )
    route = "[router]\nroutes = a\n[route:a]\nshard = a\n"
    assert load(route + "size = 4").settings.router.routes[0].match == {"size": ("4",)}
    assert "size: invalid literal" in problems(route + "size = big")[0].message
    assert "the plugin size failed: ZeroDivisionError" in problems(route + "size = 0")[0].message
    assert "failed to load (AttributeError" in problems(route + "lost = 1")[0].message
