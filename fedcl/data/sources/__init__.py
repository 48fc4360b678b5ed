"""The named data sets that fedcl can fetch and read."""
