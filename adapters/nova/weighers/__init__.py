"""The weighers that need data which only Nova provides. They apply only to requests from Nova."""
