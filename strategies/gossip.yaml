# No server: each client averages with its neighbours on a ring.
strategy: gossip
learner: finetune
