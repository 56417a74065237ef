"""Linear systems: plants, fixed controllers, responses and identification.

Nothing here learns online.
"""
