description: One client in five is 20 times slower. Compare fedavg with fedbuff.
data: mnist
clients:
  count: 100
  sampling: {per_round: 10}
  compute:
    examples_per_s: {kind: mix, values: [1000, 50], shares: [0.8, 0.2]}
training: {lr: 0.1, batch_size: 10}
schedule: {rounds_per_task: 40}
evaluation: {every: round}
methods:
  fedbuff: {schedule: {buffer: 5, rounds_per_task: 80}} # as many updates in all
