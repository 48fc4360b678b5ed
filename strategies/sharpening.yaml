# FedAvg with activation sharpening (French 1991) on each client.
strategy: fedavg
learner: sharpening
