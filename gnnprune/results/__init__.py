"""What the stages return, and how it is saved."""
