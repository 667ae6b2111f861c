"""One buffer for the processes of one machine, through shared memory."""
