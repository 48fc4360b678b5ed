description: Five clients learn three permutations of the digits in turn, with EWC. No download.
data: digits
tasks: {kind: permuted, count: 3}
clients:
  count: 5
  partition: {kind: dirichlet, alpha: 1.0}
model: {kind: mlp, hidden: [100]}
strategy: fedavg
learner: {kind: ewc, strength: 100}
training: {lr: 0.2, batch_size: 16, epochs: 2}
schedule: {rounds_per_task: 15}
