# FedAvg with synaptic intelligence (Zenke et al. 2017) on each client.
strategy: fedavg
learner: si
