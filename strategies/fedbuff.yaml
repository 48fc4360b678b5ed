# Nguyen et al. 2022. schedule.buffer is its K.
strategy: fedbuff
learner: finetune
schedule: {kind: async}
