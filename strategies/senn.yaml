# FedAvg with self-expanding networks (Mitchell et al. 2023) on each client.
strategy: fedavg
learner: senn
