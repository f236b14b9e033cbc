"""What runs in Jupyter's server, and in a kernel before its first cell.

This package stands beside `gradclinic` because importing any part of that one imports torch,
which would cost the server a few hundred MB.
"""
