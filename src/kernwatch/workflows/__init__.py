"""One function for each job. None prints or exits."""
