description: Five sites learn MNIST two digits at a time, with differential privacy for each row.
data: mnist
tasks: {kind: split, count: 5, setting: class}
clients: {count: 5}
model: {kind: mlp, hidden: [100]}
method: cumulative
training: {lr: 1.5, batch_size: 128}
schedule: {rounds_per_task: 3}
network: 4g
privacy: {unit: example, epsilon: 2, delta: 1e-5, clip: 1}
methods:
  fed3r: {model: linear}
  mean-replay: {model: linear, training: {lr: 0.4}, schedule: {rounds_per_task: 10}}
  cumulative-distributed:
    method: cumulative
    model: linear
    training: {optimizer: adam, lr: 0.02, batch_size: full}
    schedule: {rounds_per_task: 20}
    privacy: {noise: distributed}
    secure_aggregation: {min_clients: 5}
  fed3r-distributed:
    method: fed3r
    privacy: {noise: distributed}
    secure_aggregation: {min_clients: 5}
  cumulative-without-privacy: {method: cumulative, training: {lr: 0.5}}
  cumulative-distributed-without-privacy: {method: cumulative, model: linear, training: {lr: 0.4}}
