# FedAvg with A-GEM (Chaudhry et al. 2019) on each client.
strategy: fedavg
learner: agem
