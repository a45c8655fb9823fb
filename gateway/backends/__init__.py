"""What executes requests: an engine on this machine, a pool of replicas on Ray, or an upstream server."""
