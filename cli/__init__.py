"""The `shardsched` command-line interface, which also assembles the router and workers into services."""
