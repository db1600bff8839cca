"""What turns a config into items and tasks."""
