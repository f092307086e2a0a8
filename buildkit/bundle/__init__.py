"""Make an enclave's image, for Occlum or Gramine. `pipeline.py` has the steps in order."""
