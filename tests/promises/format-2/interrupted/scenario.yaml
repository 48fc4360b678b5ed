format: 2
name: format-2
description: ''
seed: 0
method: null
methods: {}
base: null
data:
  kind: digits
  validation_fraction: 0.0
  server_fraction: 0.0
  test_fraction: 0.5
  binarize: false
  standardize: false
  encoder: null
tasks:
  kind: split
  count: 2
  setting: task
  order: shared
  per_client: null
  drift: 0
  shuffle_classes: false
  first: null
  blur: 0.0
clients:
  sampling:
    kind: uniform
    per_round: null
    fraction: null
  availability:
    kind: always
  dropout: 0.0
  join: null
  leave: null
  count: 2
  partition:
    kind: iid
  compute:
    examples_per_s:
    - 100
    - 170
  state_memory: null
model:
  kind: mlp
  weights: null
  freeze: []
  hidden:
  - 4
  dropout: 0.0
  batch_norm: false
strategy:
  kind: fedprox
  weighting: examples
  mu: 0.1
learner:
- kind: ewc
  strength: 1.0
  labels: predicted
  examples: null
- kind: replay
  size: 4
  selection: balanced
  batch_size: null
training:
  optimizer: sgd
  lr: 0.1
  lr_schedule: null
  momentum: 0.5
  weight_decay: 0.0
  clip_norm: null
  augment: []
  batch_size: 32
  epochs: 1
  steps: 3
  optimizer_state: run
  class_weights: none
  dtype: float64
  precision: full
schedule:
  kind: async
  rounds_per_task: 4
  boundaries:
    kind: shared
  buffer: 1
  concurrency: null
  max_staleness: null
network:
  profile: null
  up: null
  down: null
  latency: null
compression:
  up:
    kind: topk
    error_feedback: true
    fraction: 0.5
  down:
    kind: none
  parts: {}
privacy: null
secure_aggregation: false
evaluation:
  every: task
  split: test
  model: global
  also: []
  metrics: []
  curve_batches: 10
checkpoint:
  every: 1
logging:
  tensorboard: false
  mlflow: false
  experiment: fedcl
