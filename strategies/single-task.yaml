# A reference: a new model for each task of each client.
strategy: local
learner: single-task
