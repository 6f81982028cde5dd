"""Types that commands report: listings, the history of requests and moves, and readiness."""
