"""What a job will need, worked out before it starts and without torch."""
