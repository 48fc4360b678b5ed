# FedAvg with memory aware synapses (Aljundi et al. 2018) on each client.
strategy: fedavg
learner: mas
