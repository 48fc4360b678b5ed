description: Ten clients with skewed labels learn MNIST two digits at a time, with no task labels.
data: mnist
tasks: {kind: split, count: 5, setting: class}
clients:
  count: 10
  partition: {kind: dirichlet, alpha: 0.5}
model: {kind: mlp, hidden: [200, 200]}
training: {lr: 0.05, batch_size: 32, steps: 20}
schedule: {rounds_per_task: 10}
