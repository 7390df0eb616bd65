"""The phases of a job, as they run inside it."""
