"""What a routed layer adds to a `state_dict`, and how earlier formats open."""
