# FedAvg over a low-rank adapter (Hu et al. 2022) for each task.
strategy: fedavg
learner: lora
