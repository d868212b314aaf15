"""Two models side by side: their symbols matched up, what differs, and a limit on growth."""
