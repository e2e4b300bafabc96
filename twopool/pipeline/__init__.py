"""One message, in one direction: consume, admit, schedule, execute, settle."""
