"""What one tenant has agreed to beside its plan: commitments and fixed charges."""
