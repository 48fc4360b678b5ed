# Stable SGD (Mirzadeh et al. 2020) on each client alone.
strategy: local
learner: {kind: stable-sgd, gamma: 0.8}
model: {dropout: 0.5}
training: {optimizer: sgd, lr: 0.01, momentum: 0.8, batch_size: 10}
