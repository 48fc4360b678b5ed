# FedAvg with Expert Gate (Aljundi et al. 2017). Each client has its own autoencoders.
strategy: fedavg
learner: expert-gate
