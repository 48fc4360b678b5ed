# FedAvg with iCaRL (Rebuffi et al. 2017) on each client.
strategy: fedavg
learner: icarl
