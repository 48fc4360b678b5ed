# Lin et al. 2020. The server keeps a tenth of the training rows, which no client gets.
strategy: feddf
learner: finetune
data: {server_fraction: 0.1}
