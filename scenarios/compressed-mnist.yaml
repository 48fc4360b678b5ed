description: Ten sites learn MNIST and send 1.5% of each update, in 8 bits.
data: mnist
clients: {count: 10}
training: {lr: 0.1, batch_size: 10, steps: 60}
schedule: {rounds_per_task: 100}
compression:
  up: [{kind: topk, fraction: 0.015}, int8]
