# A reference: each client alone, on all of its tasks at once.
strategy: local
learner: joint
