"""A user's own data. Only `options` and `source` are imported before a file is read."""
