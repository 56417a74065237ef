"""Online convex optimisation. Nothing here knows about plants."""
