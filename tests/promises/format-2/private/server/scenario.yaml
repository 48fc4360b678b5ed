format: 2
name: private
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
  encoder: null
  path: /srv/study/visits.csv
  test_path: null
  label: outcome
  target: null
  client: site
  task: year
  period: null
  time: null
  group: null
  split: null
  window: null
  horizon: 0
  text: null
  features: null
  ignore: []
  categorical: []
  missing: fill
  missing_values: null
  scale: check
  header: null
  match_case: null
  decimal: null
  date_format: null
  separator: null
  encoding: null
  sheet: null
  image_size: null
  public:
    rows: 30
    labels:
    - ill
    - well
    tasks:
    - '2025'
    - '2026'
    ranges:
      age:
      - 0.0
      - 100.0
      lab:
      - 0.0
      - 10.0
    categories: {}
    shape: null
tasks:
  kind: column
  count: null
  setting: domain
  order: shared
  per_client: null
  drift: 0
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
  count: 3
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
  lr: 0.1
  lr_schedule: null
  momentum: 0.0
  weight_decay: 0.0
  clip_norm: null
  augment: []
  batch_size: 10
  epochs: 1
  steps: null
  optimizer_state: round
  class_weights: none
  dtype: float32
  precision: full
schedule:
  kind: sync
  rounds_per_task: 2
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
privacy:
  unit: example
  epsilon: 3.0
  delta: 1e-05
  clip: 1.0
  noise_multiplier: null
secure_aggregation: false
evaluation:
  every: task
  split: test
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
