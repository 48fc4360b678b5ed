# fedcl run examples/own-strategy/scenario.yaml
# For the baseline, add: --method fedavg
name: own-strategy
data: digits
clients:
  count: 8
  partition: {kind: dirichlet, alpha: 0.5}
model: {kind: mlp, hidden: [64]}
strategy: {kind: momentum:ServerMomentum, beta: 0.7}
training: {lr: 0.1}
schedule: {rounds_per_task: 15}
