# FedWeIT on a MADE whose masks all clients share.
strategy: fedweit-made-star
learner: finetune
model: {kind: made, masks: shared}
