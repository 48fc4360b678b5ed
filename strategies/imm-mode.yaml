# FedAvg with mode-IMM (Lee et al. 2017) on each client.
strategy: fedavg
learner: {kind: imm, merge: mode, l2: 0.01}
