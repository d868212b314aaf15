"""What the commands find out, as data. Nothing here prints."""
