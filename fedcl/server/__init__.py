"""The coordinator: one loop that plays any schedule, on a simulated clock or a real one."""
