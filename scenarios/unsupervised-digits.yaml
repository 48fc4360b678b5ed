description: A VAE meets the ten digits one after another, with no labels. Scored by a bound on NLL.
data: {kind: digits, binarize: true}
tasks: {kind: split, count: 10, setting: class}
clients: {count: 1}
model: {kind: vae, hidden: [64], latents: 16}
training: {optimizer: adam, lr: 5e-3, batch_size: 32, steps: 40, optimizer_state: run}
schedule: {rounds_per_task: 3}
methods:
  curl: {learner: {kind: curl, components: 12}}
