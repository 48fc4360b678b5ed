# FedAvg with learning without forgetting (Li and Hoiem 2016) on each client.
strategy: fedavg
learner: lwf
