"""Other projects' functions, under their own names, argument orders and defaults."""
