# FedProx with Stable SGD on each client.
strategy: {kind: fedprox, mu: 0.01}
learner: {kind: stable-sgd, gamma: 0.8}
model: {dropout: 0.5}
training: {optimizer: sgd, lr: 0.01, momentum: 0.8, batch_size: 10}
