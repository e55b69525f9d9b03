"""What every routed layer is made of: the auction, the context of a pass, masks and usage."""
