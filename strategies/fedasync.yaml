# Xie et al. 2019.
strategy: fedasync
learner: finetune
schedule: {kind: async, buffer: 1}
