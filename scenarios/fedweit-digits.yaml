description: FedWeIT in seconds. Four clients meet five pairs of digits, each in its own order.
method: fedweit
data: digits
tasks: {kind: split, count: 5, setting: task, order: per-client}
clients: {count: 4}
model: {kind: mlp, hidden: [100, 100]}
training: {optimizer: adam, lr: 3e-3, batch_size: 16, epochs: 2, optimizer_state: task}
schedule: {rounds_per_task: 10}
evaluation: {model: local}
