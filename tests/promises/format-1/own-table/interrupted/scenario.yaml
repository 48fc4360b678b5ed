name: own-table
description: ''
seed: 0
method: null
methods: {}
base: null
data:
  kind: files
  validation_fraction: 0.0
  server_fraction: 0.0
  test_fraction: 0.2
  binarize: false
  standardize: true
  path: ../table.csv
  test_path: null
  label: null
  client: site
  task: date
  period: month
  features: null
  ignore: []
  categorical: []
  missing: fill
  missing_values: null
  match_case: null
  decimal: null
  date_format: null
  separator: null
  encoding: null
  sheet: null
  image_size: null
tasks:
  kind: column
  count: null
  setting: domain
  order: shared
  per_client: null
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
    kind: column
  compute:
    examples_per_s: unlimited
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
  kind: fedavg
  weighting: examples
learner:
  kind: finetune
training:
  optimizer: sgd
  lr: 0.05
  momentum: 0.0
  weight_decay: 0.0
  batch_size: 4
  epochs: 1
  steps: null
  optimizer_state: round
  dtype: float64
  precision: full
schedule:
  kind: sync
  rounds_per_task: 2
  boundaries:
    kind: shared
  deadline: null
  over_selection: 1.0
  quorum: 1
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
