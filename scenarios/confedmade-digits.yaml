description: ConFedMADE in seconds. Three clients model three binarised digits each.
method: confedmade
data: {kind: digits, binarize: true}
tasks: {kind: split, count: 10, setting: task, order: [[0, 1, 2], [1, 2, 3], [2, 3, 0]]}
clients: {count: 3}
model: {kind: made, hidden: 64}
training: {optimizer: adam, lr: 5e-3, batch_size: 16, epochs: 2, optimizer_state: task}
schedule: {rounds_per_task: 15}
methods: # these score each task with its own parameters, and with the latest task's too
  confedmade: &both {evaluation: {also: [latest]}}
  fedweit-made: *both
  fedweit-made-star: *both
