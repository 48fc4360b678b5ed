# fedcl run examples/own-learner/scenario.yaml
# For the baseline, add: --method fedavg
name: own-learner
data: digits
tasks: {kind: permuted, count: 2}
clients: {count: 4}
model: {kind: mlp, hidden: [64]}
learner: {kind: keepsakes:Keepsakes, rows: 20}
training: {lr: 0.3}
schedule: {rounds_per_task: 10}
