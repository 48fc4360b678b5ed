# FedAvg with online EWC (Schwarz et al. 2018) on each client.
strategy: fedavg
learner: online-ewc
