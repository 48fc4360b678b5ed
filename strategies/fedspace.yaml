# Shenaj et al. 2023, with a changed loss that keeps old classes when all clients share one order of
# tasks. The paper's is {separate: false, prototype: 0.01}.
strategy: {kind: fedspace, separate: true, prototype: 1.0}
learner: finetune
