description: A loss of your own, which learns the time within which nine deliveries in ten arrive.
data: {kind: files, path: "deliveries:rows", target: minutes}
objective: {kind: "quantile:Quantile", level: 0.9}
clients: {count: 4}
model: linear
training: {lr: 0.05}
schedule: {rounds_per_task: 20}
