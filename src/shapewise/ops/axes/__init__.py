"""For each operator, the axes along which its pieces are independent. Views need no rule: their shapes say it."""
