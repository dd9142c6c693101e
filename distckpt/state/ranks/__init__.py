"""What differs between ranks, and who may take it when the ranks are no longer those that saved."""
