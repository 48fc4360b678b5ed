# Each client alone, keeping all of its past rows.
strategy: local
learner: cumulative
