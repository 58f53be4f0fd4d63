"""What MLARadixCache is made of."""
