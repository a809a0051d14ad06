"""What runs inside pods: one module a step, each a thin door to its stage."""
