"""The building blocks of MLARadixCache."""
