# FedAvg, with clients that keep some rows of past tasks and train on them again.
strategy: fedavg
learner: replay
