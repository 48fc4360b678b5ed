description: Ten clients train a small convolutional network on MNIST.
data: {kind: mnist, validation_fraction: 0.1}
clients: {count: 10}
model: cnn
training: {lr: 0.1, batch_size: 32, steps: 10}
schedule: {rounds_per_task: 40}
