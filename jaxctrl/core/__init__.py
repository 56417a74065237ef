"""What the other rooms share: controllers, costs, signals, faults, arrays and files."""
