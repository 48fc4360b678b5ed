# APD, with its base averaged by FedProx.
strategy: {kind: fedprox, mu: 0.01}
learner: apd
