format: 2
name: flower-app
description: ''
seed: 0
method: null
methods: {}
base: null
data:
  kind: flower-app
  validation_fraction: 0.0
  server_fraction: 0.5
  test_fraction: null
  binarize: false
  standardize: false
  encoder: null
  public: null
tasks:
  kind: single
  count: 1
  setting: domain
  order: shared
  per_client: null
  drift: 0
clients:
  sampling:
    kind: uniform
    per_round: 2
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
  kind: flower-app
  weights: null
  freeze: []
strategy:
  kind: fedcurv
  strength: 1.0
  examples: null
learner:
  kind: finetune
training:
  optimizer: sgd
  lr: 0.05
  lr_schedule: null
  momentum: 0.0
  weight_decay: 0.0
  clip_norm: null
  augment: []
  batch_size: 32
  epochs: 1
  steps: null
  optimizer_state: round
  class_weights: none
  dtype: float32
  precision: full
schedule:
  kind: sync
  rounds_per_task:
  - 2
  - 2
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
  every: round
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
