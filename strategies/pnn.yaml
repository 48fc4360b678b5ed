# FedAvg with progressive networks (Rusu et al. 2016) on each client.
strategy: fedavg
learner: pnn
