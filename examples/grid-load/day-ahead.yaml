# Ten regions of a power grid forecast their load a day ahead, and learn year by year.
data:
  kind: files
  path: pjm-load
  client: file
  rename: {"*_MW": load}  # each file names the column after its region
  target: load
  time: Datetime
  period: year
  window: 168
  horizon: 24
  test_fraction: 0.05
tasks: {kind: column, count: 15}  # 2002 to 2016. Later years are left for the test
model: {kind: mlp, hidden: [64], relative: true}
training: {optimizer: adam, lr: 0.001, batch_size: 256}
schedule: {rounds_per_task: 3}
