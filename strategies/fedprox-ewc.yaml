# FedProx with EWC on each client.
strategy: {kind: fedprox, mu: 0.01}
learner: ewc
