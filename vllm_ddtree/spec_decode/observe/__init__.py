"""What a step tells the scheduler, the operator and the commands."""
