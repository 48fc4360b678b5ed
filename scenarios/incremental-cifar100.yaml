description: The TARGET paper's CIFAR-100. Five clients meet 20 new classes in each of five tasks.
data: {kind: cifar100, standardize: true}
tasks: {kind: split, count: 5, setting: class}
clients:
  count: 5
  partition: {kind: dirichlet, alpha: 0.5}
model: resnet18
training: {lr: 0.01, momentum: 0.9, weight_decay: 5e-4, batch_size: 128, epochs: 5}
schedule: {rounds_per_task: 100}
methods:
  target: # the paper's settings
    strategy:
      strength: 25
      synthesis: {rounds: 32, warmup: 20, student_steps: 400}
