"""The filters that need data which only Nova provides. The engine has Nova's other filters."""
