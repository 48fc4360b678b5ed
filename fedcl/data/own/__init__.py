"""A user's own data. Only `options` and `terms` are imported before a file is read."""
