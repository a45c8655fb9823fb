"""Work for the outside world, committed with the change that calls for it and tried until it is done."""
