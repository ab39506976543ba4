"""What all imitations share: scaling, centring and rounding on the host. Start with `products.py`."""
