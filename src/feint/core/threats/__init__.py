"""What an attacker may change: a class for each norm."""
