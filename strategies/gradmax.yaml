# FedAvg with GradMax (Evci et al. 2022) on each client.
strategy: fedavg
learner: gradmax
