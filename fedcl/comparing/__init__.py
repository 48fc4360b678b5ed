"""Runs each method under each variation and seed, and makes one table of the results.

`grid` reads what to compare, `planning` checks every run, and `executor` or `on_ray` performs them.
`common_rows` scores global and personal models on the same rows. `measure` and `rows` turn the run
folders into figures, `display` rounds them, and `files` saves them. `comparison.compare` does all
of that, for the command and for `entry`, which is the way in from Python.

Nothing is imported here, so that a worker can set itself up before it waits for torch.
"""
