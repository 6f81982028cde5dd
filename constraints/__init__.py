"""The hard rules of placement. One file holds each rule's filter, commit-time check and audit check."""
