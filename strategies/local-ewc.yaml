# EWC on each client alone.
strategy: local
learner: ewc
