# FedAvg with VASE (Achille et al. 2018) on each client. It needs the model `vae`.
strategy: fedavg
learner: vase
