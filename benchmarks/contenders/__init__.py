"""Each module's `run(work, rounds, device, tick)` calls `tick` before the first round and after
every round, and returns the final test accuracy. `method_loops` does so for a method's workload."""
