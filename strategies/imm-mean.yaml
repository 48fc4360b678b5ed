# FedAvg with mean-IMM (Lee et al. 2017) on each client.
strategy: fedavg
learner: {kind: imm, merge: mean}
