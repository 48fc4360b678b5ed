description: McMahan's MNIST experiment with 1.5% of each update sent, in 8 bits.
data: mnist
clients:
  count: 100
  sampling: {per_round: 10}
training: {lr: 0.1, batch_size: 10}
schedule: {rounds_per_task: 87}
compression:
  up: [{kind: topk, fraction: 0.015}, int8]
