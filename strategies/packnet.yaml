# FedAvg with PackNet (Mallya and Lazebnik 2018).
strategy: fedavg
learner: packnet
