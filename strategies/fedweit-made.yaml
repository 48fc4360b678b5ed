# FedWeIT on a MADE whose masks differ from client to client.
strategy: fedweit-made
learner: finetune
model: {kind: made, masks: per-client}
