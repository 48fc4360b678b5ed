# FedAvg with EWC (Kirkpatrick et al. 2017) on each client.
strategy: fedavg
learner: ewc
