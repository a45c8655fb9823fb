"""How a worker's memory and time are divided, so that whoever floods it uses up only their own share."""
