# A reference: FedAvg on all tasks at once.
strategy: fedavg
learner: joint
