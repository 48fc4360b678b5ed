description: Three clients learn five permutations of MNIST's pixels. A row's task is given.
data: mnist
tasks: {kind: permuted, count: 5, setting: task}
clients: {count: 3}
model: {kind: mlp, hidden: [256, 256]}
training: {optimizer: adam, lr: 2e-3, batch_size: 64, steps: 50, optimizer_state: task}
schedule: {rounds_per_task: 6}
evaluation: {every: task}
methods:
  hat: {learner: {kind: hat, sparsity: 4}, training: {steps: 75}}
  pathnet: # a round trains two paths, so it has twice the steps
    learner: {kind: pathnet, modules: 10, active: 2}
    training: {lr: 4e-3, steps: 100}
  lora: {learner: {kind: lora, rank: 32, alpha: 96}}
