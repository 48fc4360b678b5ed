# FedAvg with dynamic node creation (Ash 1989) on each client.
strategy: fedavg
learner: dnc
