data: digits
tasks: {kind: split, count: 5, per_client: 2}
clients: {count: 2}
model: {kind: mlp, hidden: [2]}
training: {steps: 3}
schedule: {rounds_per_task: 1}
