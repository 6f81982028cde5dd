"""Types that commands report: the results of calls, the history of requests and moves, and readiness."""
