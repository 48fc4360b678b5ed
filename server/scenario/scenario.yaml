# The server and every site hold a copy of this file. Only paths and devices may differ.
description: Three sites learn two permutations of the digits in turn, with FedCurv. No download.
method: fedcurv
data: digits
tasks: {kind: permuted, count: 2}
clients: {count: 3}
model: {kind: mlp, hidden: [100]}
training: {lr: 0.1, batch_size: 16, epochs: 2}
schedule: {rounds_per_task: 10}
