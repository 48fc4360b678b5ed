description: The ConFedMADE paper's MNIST. Five clients model five binarised digits in turn.
method: confedmade
data: {kind: mnist, binarize: true}
tasks:
  kind: split
  count: 10
  setting: task
  order: # client c's task t is the digit (c + 3t) mod 10
    - [0, 3, 6, 9, 2]
    - [1, 4, 7, 0, 3]
    - [2, 5, 8, 1, 4]
    - [3, 6, 9, 2, 5]
    - [4, 7, 0, 3, 6]
clients: {count: 5}
model: {kind: made, hidden: 500}
training: {optimizer: adam, lr: 1e-3, batch_size: 100, optimizer_state: task}
schedule: {rounds_per_task: 20}
methods: # these score each task with its own parameters, and with the latest task's too
  confedmade: &both {evaluation: {also: [latest]}}
  fedweit-made: *both
  fedweit-made-star: *both
