"""A file per revision, numbered in order. The last number is `schema.REVISION`."""
