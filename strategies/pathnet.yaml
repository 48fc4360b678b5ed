# FedAvg with PathNet (Fernando et al. 2017).
strategy: fedavg
learner: pathnet
