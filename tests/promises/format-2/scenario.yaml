name: format-2
data: {kind: digits, test_fraction: 0.5}
tasks: {kind: split, count: 2, setting: task}
clients:
  count: 2
  compute: {examples_per_s: [100, 170]}
model: {kind: mlp, hidden: [4]}
strategy: {kind: fedprox, mu: 0.1}
learner: [{kind: ewc, strength: 1}, {kind: replay, size: 4}]
training: {lr: 0.1, momentum: 0.5, steps: 3, optimizer_state: run, dtype: float64}
schedule: {kind: async, rounds_per_task: 4}
compression: {up: {kind: topk, fraction: 0.5}}
checkpoint: {every: 1}
