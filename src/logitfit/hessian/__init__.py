"""Models of the Hessian behind one interface, and the policy that chooses among them."""
