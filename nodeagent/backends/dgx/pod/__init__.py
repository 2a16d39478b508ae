"""What every pod runs. It is copied to the PVC and runs under the image's Python: standard library only, 3.9 and up."""
