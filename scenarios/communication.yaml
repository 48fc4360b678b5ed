description: What each method costs. Ten clients on 4G learn three permutations of MNIST.
data: {kind: mnist, validation_fraction: 0.1}
tasks: {kind: permuted, count: 3, setting: task}
clients:
  count: 10
  partition: {kind: dirichlet, alpha: 1.0}
  compute: {examples_per_s: 1000}
training: {optimizer: adam, lr: 1e-3, batch_size: 32, steps: 20, optimizer_state: task}
schedule: {rounds_per_task: 15}
network: 4g
methods:
  fedcurv: {strategy: {examples: 500}}
