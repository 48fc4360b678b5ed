description: The IID MNIST experiment of McMahan et al. 2017, which reached 97% in 87 rounds.
data: mnist
clients:
  count: 100
  sampling: {per_round: 10}
model: {kind: mlp, hidden: [200, 200]}
strategy: fedavg
training: {lr: 0.1, batch_size: 10, epochs: 1}
schedule: {rounds_per_task: 87}
evaluation: {every: round}
