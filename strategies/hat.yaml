# FedAvg with hard attention to the task (Serra et al. 2018).
strategy: fedavg
learner: hat
