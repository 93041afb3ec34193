"""Request schedules aimed at block boundaries, reuse and preemption."""
