"""The parts of the HTML report: the data that it is given, and the files that draw it."""
