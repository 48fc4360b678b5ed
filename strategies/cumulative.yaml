# FedAvg, with clients that keep all of their past rows.
strategy: fedavg
learner: cumulative
