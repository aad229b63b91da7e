"""What happened in this process, and the report that shows it."""
