"""What a job will take in memory, disk and time, worked out before it runs."""
