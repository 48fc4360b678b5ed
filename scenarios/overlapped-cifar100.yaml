description: The FedWeIT paper's Overlapped CIFAR-100. Five clients, ten superclasses each.
method: fedweit
# 70% of the rows train, 20% test and 10% validate.
data: {kind: cifar100, test_fraction: 0.2, validation_fraction: 0.125, standardize: true}
tasks: {kind: superclass, setting: task, order: per-client, per_client: 10}
clients: {count: 5}
model: lenet
training: {optimizer: adam, lr: 3.3e-4, batch_size: 100, optimizer_state: task}
schedule: {rounds_per_task: 20}
evaluation: {model: local}
