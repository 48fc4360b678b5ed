format: 2
name: digits
description: ''
seed: 0
method: ewc
methods: {}
base: null
data:
  kind: digits
  validation_fraction: 0.2
  server_fraction: 0.0
  test_fraction: 0.2
  binarize: false
  standardize: false
  encoder: null
tasks:
  kind: split
  count: 5
  setting: class
  order: shared
  per_client: 1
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
    examples_per_s: unlimited
  state_memory: null
model:
  kind: mlp
  weights: null
  freeze: []
  hidden:
  - 2
  dropout: 0.0
  batch_norm: false
strategy:
  kind: fedavg
  weighting: examples
learner:
  kind: ewc
  strength: 725.701
  labels: predicted
  examples: null
training:
  optimizer: sgd
  lr: 0.0626033
  lr_schedule: null
  momentum: 0.0
  weight_decay: 0.0
  clip_norm: null
  augment: []
  batch_size: 32
  epochs: 1
  steps: 3
  optimizer_state: round
  class_weights: none
  dtype: float32
  precision: full
schedule:
  kind: sync
  rounds_per_task: 1
  boundaries:
    kind: shared
  deadline: null
  over_selection: 1.0
  quorum: null
network:
  profile: null
  up: null
  down: null
  latency: null
compression:
  up:
    kind: none
  down:
    kind: none
  parts: {}
privacy: null
secure_aggregation: false
evaluation:
  every: end
  split: validation
  model: global
  also: []
  metrics: []
  curve_batches: 10
checkpoint:
  every: auto
logging:
  tensorboard: false
  mlflow: false
  experiment: fedcl
