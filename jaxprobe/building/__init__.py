"""Building the nine sentence tasks from parsed text."""
