"""Build native ML libraries for the machine they must run on, and show that they run there."""
