"""`anyangle audit`: models side by side, as a table, a report and a recommendation."""
