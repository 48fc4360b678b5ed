"""Choosing a scenario's settings without a look at its test rows.

`space` reads what to search, `protocol` says which tasks and rows a run may see, `sampling`
proposes settings, `search.tune` runs them, and `winners` makes one scenario of the best.
`entry` is the way in from Python.
"""
