# The first six seasons of twelve stations, each as a task.
data:
  kind: files
  path: beijing-air
  target: PM2.5
  client: station
  time: [year, month, day, hour]
  period: season
  window: 6
  horizon: 6
  features: [PM2.5, PM10, SO2, NO2, CO, O3, TEMP, PRES, DEWP, RAIN, WSPM]
tasks: {kind: column, count: 6}
model: {kind: mlp, hidden: [64, 64]}
training: {optimizer: adam, lr: 0.003, batch_size: 64}
schedule: {rounds_per_task: 10}
