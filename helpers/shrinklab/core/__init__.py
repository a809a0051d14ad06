"""What every stage stands on: settings, the workspace, text, checkpoints and child processes."""
