"""CSV, Parquet and workbooks, as people save them, read into named columns."""

from fedcl.data.own.tables.formats import read_table
from fedcl.data.own.tables.table import Table, array_column, as_text, numbered

__all__ = ["Table", "array_column", "as_text", "numbered", "read_table"]
