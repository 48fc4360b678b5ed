# FedAvg with CURL (Rao et al. 2019) on each client. It needs the model `vae`.
strategy: fedavg
learner: curl
