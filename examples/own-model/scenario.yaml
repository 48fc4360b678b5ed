# fedcl run examples/own-model/scenario.yaml
name: own-model
data: digits
clients: {count: 4}
model: {kind: network:Residual, width: 32}
training: {lr: 0.1}
schedule: {rounds_per_task: 8}
