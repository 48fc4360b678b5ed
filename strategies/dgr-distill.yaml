# FedAvg with generative replay and distillation (van de Ven and Tolias 2019) on each client.
strategy: fedavg
learner: {kind: dgr, distill: true}
