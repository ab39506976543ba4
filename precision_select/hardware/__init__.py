"""What the card is: detection, classes, the catalogue and stored calibration."""
