"""The code that runs inside pods: one module for each pipeline step, and one for a Katib trial."""
