"""The web page: its files, and the data that they show."""
