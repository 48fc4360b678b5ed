# FedAvg with GEM (Lopez-Paz and Ranzato 2017) on each client.
strategy: fedavg
learner: gem
