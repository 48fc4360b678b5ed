"""Many runs, one table: methods x variations x seeds.

`grid` reads what to compare, `trials` checks it, `executor` runs it, `common_rows` scores unlike
models on the same rows, `measure` and `rows` turn the run folders into figures, and `files` saves
them. `comparison.compare` does all of that.

Nothing is imported here, so that a worker can set itself up before it waits for torch.
"""
