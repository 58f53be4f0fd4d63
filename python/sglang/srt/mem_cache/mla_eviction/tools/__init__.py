"""Commands for operators. The server never imports them."""
