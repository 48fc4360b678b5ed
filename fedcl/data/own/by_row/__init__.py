"""Reads a user's files under `data.public`, where a row is read from itself and the scenario alone.

Privacy bounds what one row adds to a sum. That bound is void if a row can change how the others
are read, or can stop its site, which the server would see. So nothing here is inferred across rows,
and no row raises an error unless the scenario says `missing: refuse`. What cannot be read is named
in the log, which stays at the site.
"""

from fedcl.data.own.by_row.records import read_by_row

__all__ = ["read_by_row"]
