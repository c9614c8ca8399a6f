"""The door: whatever users hold becomes arrays here, and their shapes are checked once."""
