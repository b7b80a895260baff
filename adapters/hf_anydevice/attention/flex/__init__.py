"""torch's flex attention where torch cannot run it. `route` decides, and `pieces` computes."""
