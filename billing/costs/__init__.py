"""What members cost the operator, and the margins that follow."""
