"""What all other packages share. Importing this package imports nothing heavy."""
