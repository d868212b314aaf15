"""What an operator rule is written with."""
