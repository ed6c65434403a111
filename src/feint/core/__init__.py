"""What every task shares. Nothing here knows about a particular task."""
