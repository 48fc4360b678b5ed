# APD (Yoon et al. 2020) on each client alone.
strategy: local
learner: apd
