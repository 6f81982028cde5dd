"""The weighers, under the names that Nova gives them."""
