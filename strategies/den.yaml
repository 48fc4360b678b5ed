# FedAvg with dynamically expandable networks (Yoon et al. 2018) on each client.
strategy: fedavg
learner: den
