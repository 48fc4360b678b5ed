# FedAvg with context-dependent gating (Masse et al. 2018). It needs the task setting.
strategy: fedavg
learner: xdg
