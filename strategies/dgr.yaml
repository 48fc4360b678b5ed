# FedAvg with deep generative replay (Shin et al. 2017) on each client.
strategy: fedavg
learner: dgr
