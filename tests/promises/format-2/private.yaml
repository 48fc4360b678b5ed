data:
  kind: files
  path: visits.csv
  label: outcome
  client: site
  task: year
  public:
    rows: 30
    labels: [ill, well]
    tasks: [2025, 2026]
    ranges: {age: [0, 100], lab: [0, 10]}
clients: {count: 3}
model: {kind: mlp, hidden: [4]}
training: {batch_size: 10, lr: 0.1}
schedule: {rounds_per_task: 2}
privacy: {unit: example, epsilon: 3}
