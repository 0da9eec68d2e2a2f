"""What the families share whose components are groups of Dirichlet shapes."""
