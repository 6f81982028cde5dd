"""The hard rules of placement. Each rule is one file with its filter, its check at commit and its audit."""
