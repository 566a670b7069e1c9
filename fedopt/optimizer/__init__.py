"""From logical to placed plans: rewrites, statistics, join order (phase one), placement (phase two)."""
